import asyncio
import time

import pytest
from sqlalchemy import func, literal, select, text
from sqlalchemy.exc import IntegrityError

from runyard.kit.errors import InvalidArgument, StartupError
from runyard.kit.settings import Settings
from runyard.kit.sql import now, open_database, upsert
from runyard.kit.sql.paging import fetch_page
from runyard.kit.sql.postgres import Postgres
from runyard.kit.tables import api_keys
from runyard.v1.admin_pb2 import ListApiKeysRequest
from tests.support import servers


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    with servers.PgBouncer(postgres.port) as pooler:
        yield pooler


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def settings(request, tmp_path):
    url = None if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    if request.param == "pgbouncer":
        url = request.getfixturevalue("pgbouncer").url(url)
    return Settings(data_dir=tmp_path, database_url=url)


@pytest.fixture
async def database(settings):
    async with open_database(settings) as opened:
        yield opened


def add(name):
    return upsert(api_keys).values(id=name, hash=name, tenant="t", user_id="u", role=1, name="", created_at=now())


async def names(database):
    return sorted(row.id for row in await database.fetch(select(api_keys)))


async def test_a_failed_write_leaves_nothing_and_spares_its_neighbours(database):
    def fail_halfway(connection):
        connection.execute(add("half"))
        raise KeyError

    await database.execute(add("a"))
    writes = [database.execute(add("b")), database.transact(fail_halfway), database.execute(add("a"))]
    results = await asyncio.gather(*writes, database.execute(add("c")), return_exceptions=True)
    assert [type(result) for result in results[1:3]] == [KeyError, IntegrityError]
    assert await names(database) == ["a", "b", "c"]


async def test_postgres_keeps_the_plan_of_a_repeated_statement_but_not_of_a_page(postgres):
    async with Postgres(postgres.new_database(), 1) as database:
        for number in range(10):
            await database.fetch(select(literal(number).label("again")))
            await database.fetch(select(literal(number).label("page")).limit(1))
        kept = await database.fetch(text("SELECT statement FROM pg_prepared_statements WHERE generic_plans > 0"))
    assert {row.statement.split()[3] for row in kept if "$1" in row.statement} == {"again"}


async def test_a_heartbeat_outlasts_its_connection(postgres):
    async with open_database(Settings(database_url=postgres.new_database())) as database:
        [(before,)] = await database.execute_first(select(func.pg_backend_pid()))
        await database.fetch(select(func.pg_terminate_backend(before, 5000)))
        [(after,)] = await database.execute_first(select(func.pg_backend_pid()))
    assert after != before


async def test_upserts_and_the_clock_agree_on_both_databases(database):
    await database.execute(add("a"))
    assert not await database.execute(add("a").on_conflict_do_nothing().returning(api_keys.c.id))
    update = add("a").on_conflict_do_update(index_elements=["id"], set_={"role": api_keys.c.role + 1})
    [row] = await database.execute(update.returning(api_keys))
    assert row.role == 2
    assert row.created_at == pytest.approx(time.time(), abs=30)


async def test_pages_cover_every_row_once_and_refuse_a_foreign_token(database):
    for name in "abcde":
        await database.execute(add(name))
    order, seen, request = [api_keys.c.created_at, api_keys.c.id], [], ListApiKeysRequest(page_size=2)
    for _ in range(3):
        rows, request.page_token = await fetch_page(database, select(api_keys), order, request, descending=True)
        seen += [row.id for row in rows]
    assert (seen, request.page_token) == (list("edcba"), "")
    for token in ("nonsense", "WzFd", "bnVsbA==", "é"):
        with pytest.raises(InvalidArgument):
            await fetch_page(database, select(api_keys), order, ListApiKeysRequest(page_token=token))


async def test_data_from_a_newer_release_is_refused_untouched(settings, database):
    await database.execute(add("kept"))
    await database.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StartupError, match="newer Runyard"):
        async with open_database(settings):
            pass
    assert await names(database) == ["kept"]


async def test_many_statements_at_once_each_get_their_own_answer(database):
    async def work(number):
        await database.execute(add(f"key {number}"))
        query = select(api_keys.c.id).where(api_keys.c.id == f"key {number}")
        assert await database.transact(lambda connection: connection.scalar(query)) == f"key {number}"
        assert (await database.fetch_one(text(f"SELECT {number}")))[0] == number
        if database.postgres:
            lists = text("SELECT cardinality(CAST(:some AS real[]))"), {"some": [0.5] * number}
            assert (await database.fetch_one(*lists))[0] == number
            limit = text("SHOW idle_in_transaction_session_timeout")
            assert await database.transact(lambda connection: connection.scalar(limit)) == "2s"

    await asyncio.gather(*map(work, range(60)))


@pytest.mark.parametrize(
    "url",
    [
        "postgres://runyard@127.0.0.1:{port}/postgres?connect_timeout=10&channel_binding=prefer&sslmode=prefer",
        "postgresql://runyard:a#b?c@127.0.0.1:{port}/postgres?keepalives=1&keepalives_idle=30&gssencmode=disable",
        "postgresql:///postgres?host=127.0.0.1&port={port}&user=runyard&options=-c%20work_mem%3D5MB&",
        "postgresql://runyard@localhost:{port}/other?hostaddr=127.0.0.1&dbname=postgres&client_encoding=latin1",
        "postgresql://runyard@127.0.0.1:{closed},127.0.0.1:{port}/postgres?target_session_attrs=read-write&sslsni=0",
        " postgresql://runyard@127.0.0.1/postgres?port={port}&fallback_application_name=a+b&pgbouncer=true\n",
    ],
)
async def test_a_url_that_libpq_takes_works(postgres, url):
    async with Postgres(url.format(port=postgres.port, closed=servers.free_port()), 1) as database:
        assert await database.fetch(text("SELECT current_database(), 'ñ€'")) == [("postgres", "ñ€")]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://runyard:hunter2@127.0.0.1:{port}/postgres", "postgresql://"),
        ("postgresql://runyard:hunter2/x@127.0.0.1:{port}/postgres", "malformed"),
        ("postgresql://runyard:hunter2@127.0.0.1:{port}/postgres?sslmode=yes", "sslmode"),
        ("postgresql://runyard:hunter2@127.0.0.1:{port}/postgres?connect_timeout=soon", "connect_timeout"),
        ("postgresql://runyard:hunter2@127.0.0.1:{port}/postgres?sslmod=require", "sslmod"),
        ("postgresql://runyard:hunter2@127.0.0.1:{port}/postgres?sslrootcert=system", "SSL"),
        ("postgresql://runyard:hunter2@127.0.0.1:{port}/postgres?channel_binding=require&sslmode=prefer", "SSL"),
        ("postgresql://runyard:hunter2@127.0.0.1:{port}/postgres?require_auth=scram-sha-256", "require_auth"),
        ("postgresql://runyard:hunter2@127.0.0.1:{port}/absent", "absent"),
    ],
)
async def test_a_bad_url_names_its_cause_and_not_its_password(postgres, url, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        async with open_database(Settings(database_url=url.format(port=postgres.port))):
            pass
    assert "hunter2" not in str(caught.value)
