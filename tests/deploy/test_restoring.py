"""A database that may have lost commits is noticed, and one that cannot have is left alone."""

import asyncio
import json
import subprocess
from contextlib import AsyncExitStack

import pytest

from runyard.kit.errors import Outage, StartupError
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database, restored_at
from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME
from tests.support import servers
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually
from tests.support.processes import RUNYARD
from tests.support.provider import Turn
from tests.support.runs import apply, create, finished, pending
from tests.support.servers import pg_dump, psql

AUTH = {"admin_key": "root key", "mesh_secret": "mesh secret"}


@pytest.fixture
async def shop(provider):
    """The model's first answer asks for a write, once `shop.go` is set."""
    async with ToolEndpoint() as endpoint:
        endpoint.go = asyncio.Event()
        provider.by_turn(Turn("One moment.", [("refund", {})], hold=endpoint.go), "Refunded.")
        tools = {"http": [endpoint.tool(approval="none")]}
        endpoint.settings = provider.settings | {"tools": tools, "auth": AUTH, "lease_seconds": 2}
        yield endpoint


async def begin(mesh, provider):
    await apply(mesh, name="shop", tools=["refund"])
    run = await create(mesh, agent="shop")
    await eventually(lambda: provider.received)
    return run


async def noticed(url, **settings):
    """Whether a process that starts now marks the runs."""
    marks = []
    async with open_database(Settings(database_url=url, **settings), on_restore=marks.append) as database:
        assert not marks or await database.transact(restored_at)
    return bool(marks)


@pytest.mark.parametrize("way", ["at the start", "under a process", "under a process behind a pooler"])
async def test_a_run_from_a_dump_asks_before_the_write_that_it_has_since_made(
    way, start_mesh, postgres, shop, provider
):
    direct = url = postgres.new_database()
    async with AsyncExitStack() as stack:
        if "pooler" in way:
            url = stack.enter_context(servers.PgBouncer(postgres.port)).url(direct)
        mesh = await start_mesh(database_url=url, **shop.settings)
        run = await begin(mesh, provider)
        dump = await asyncio.to_thread(pg_dump, direct, "--clean")
        shop.go.set()
        assert (await finished(mesh, run)).output == "Refunded."
        if way == "at the start":
            await mesh.stop()
        await asyncio.to_thread(psql, direct, dump)
        if way == "at the start":
            # Whichever service is first marks the runs.
            await (await start_mesh("router", database_url=url, **shop.settings)).stop()
            assert psql(direct, "SELECT count(*) FROM runs WHERE restored_at IS NOT NULL") == "1"
            mesh = await start_mesh(database_url=url, **shop.settings)
        await eventually(lambda: psql(direct, "SELECT restored_at FROM lineage"))
        [approval] = await pending(mesh, run)
        assert (approval.kind, len(shop.received)) == (APPROVAL_KIND_UNKNOWN_OUTCOME, 1)
        await mesh.stop()


async def test_every_way_of_loading_a_copy_is_noticed_once(postgres):
    url, other = postgres.new_database(), postgres.new_database()
    name = url.rpartition("/")[2]
    assert not await noticed(url)
    dump, data = pg_dump(url), pg_dump(url, "--data-only", "--table=lineage")
    psql(other, f"BEGIN;\n{dump}\nCOMMIT;")
    assert [await noticed(other), await noticed(other)] == [True, False]
    for _ in range(2):
        psql(other, f"DROP DATABASE {name}; CREATE DATABASE {name}")
        psql(url, dump)
        assert await noticed(url)
    psql(url, f"TRUNCATE lineage;\n{data}")
    assert await noticed(url)
    psql(other, f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    assert [await noticed(f"{url}_copy"), await noticed(url)] == [True, False]


async def test_nothing_is_used_until_the_restore_is_whole(postgres):
    url, other = postgres.new_database(), postgres.new_database()
    await noticed(url)
    psql(other, pg_dump(url, "--section=pre-data", "--section=data"))
    with pytest.raises(StartupError, match="being restored"):
        await noticed(other)
    psql(other, pg_dump(url, "--section=post-data"))
    assert await noticed(other)


async def test_upkeep_is_no_restore_and_a_failover_is_one_unless_replication_is_synchronous():
    with servers.Postgres() as postgres:
        url, synchronous, marks = postgres.new_database(), postgres.new_database(), []
        assert not await noticed(synchronous)
        async with open_database(Settings(database_url=url), on_restore=marks.append) as database:

            async def use():
                with pytest.raises(Outage):  # The connection that the restart broke.
                    await database.transact(restored_at)
                return await database.transact(restored_at)

            psql(url, "VACUUM FULL; VACUUM FREEZE; REINDEX DATABASE; CLUSTER lineage USING lineage_pkey")
            for mode in ("fast", "immediate"):
                postgres.stop(mode)
                postgres.start()
                assert (await use(), marks) == (None, [])
            postgres.promote()
            assert (bool(await use()), len(marks)) == (True, 1)
        assert not await noticed(synchronous, synchronous_replication=True)
        assert not await noticed(synchronous)


async def test_a_disk_snapshot_takes_one_command(start_mesh, stores, shop, provider, tmp_path):
    mesh = await start_mesh(**stores, **shop.settings)
    run = await begin(mesh, provider)
    await mesh.stop()
    (tmp_path / "runyard.yaml").write_text(json.dumps({"data_dir": "data", **stores}))
    subprocess.run([*RUNYARD, "mark-restored"], cwd=tmp_path, check=True)
    shop.go.set()
    [approval] = await pending(await start_mesh(**stores, **shop.settings), run)
    assert (approval.kind, shop.received) == (APPROVAL_KIND_UNKNOWN_OUTCOME, [])
