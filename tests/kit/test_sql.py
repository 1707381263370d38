import asyncio
import time

import pytest
from sqlalchemy import select, text
from sqlalchemy.exc import IntegrityError

from runyard.kit.errors import InvalidArgument, StartupError
from runyard.kit.settings import Settings
from runyard.kit.sql import now, open_database, upsert
from runyard.kit.sql.paging import fetch_page
from runyard.kit.tables import api_keys
from runyard.v1.admin_pb2 import ListApiKeysRequest


@pytest.fixture
def settings(stores, tmp_path):
    return Settings(data_dir=tmp_path, **stores)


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
