"""Who migrates, what a killed migration leaves, and neighbouring formats side by side."""

import asyncio
import gzip
import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from runyard.kit.errors import StartupError
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.kit.sql.formats import FORMAT, check_format
from tests.stored.record import HERE
from tests.stored.world import SETUP, open_world
from tests.support.mesh import eventually, refused
from tests.support.next_release import NEXT, NextRelease
from tests.support.processes import RUNYARD, Server
from tests.support.runs import create, decide, finished, pending
from tests.support.servers import pg_dump, psql

# Waits for a file, with its changes made and not committed.
SLOW = """
    import pathlib, time
    op.execute("UPDATE api_keys SET name = name || '+'")
    pathlib.Path("halfway").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return NextRelease(tmp_path_factory.mktemp("next"))


@pytest.fixture
def next_release(copy):
    copy.migration.write_text(copy.written)
    return copy


async def test_neighbouring_releases_serve_side_by_side_and_roll_back(next_release, cluster, start_mesh, tmp_path):
    async with open_world() as world:
        settings = world.settings | cluster
        this = await start_mesh(**settings)
        await this.agents.Apply(SETUP)
        ours = await create(this, "Case: approval.", agent="clerk")
        [card] = await pending(this, ours)
        async with Server(tmp_path, env=next_release.env, **settings) as newer:
            assert psql(cluster["database_url"], "SELECT version_num FROM alembic_version") == NEXT
            await decide(newer.stubs, card)
            assert (await finished(this, ours)).output == "Done: approval"
            assert (await this.run("Case: plain.", agent="clerk")).output == "Done: plain"
            theirs = await create(newer.stubs, "Case: member.", agent="team")
            [card] = await pending(newer.stubs, theirs)
        await this.stop()

        back = await start_mesh(**settings)
        await decide(back, card)
        assert (await finished(back, theirs)).output == "Done: member"
        assert set(world.writes.values()) == set(world.asked.values()) == {1}
        await back.stop()


async def test_a_format_that_shuts_this_release_out_stops_it(next_release, cluster, start_mesh, tmp_path):
    mesh = await start_mesh("orchestrator", **cluster)
    next_release.migration.write_text(next_release.written + f"\noldest_reader = {NEXT!r}\n")
    await asyncio.to_thread(next_release.migrate(tmp_path, **cluster).communicate)
    with refused("UNAVAILABLE", "newer Runyard"):
        for number in range(300):
            await mesh.user(f"user{number}")
            await asyncio.sleep(0.1)
    with pytest.raises(StartupError, match="newer Runyard"):
        await start_mesh("router", **cluster)


async def test_a_killed_migration_has_changed_nothing_and_runs_again(next_release, stores, start_mesh, tmp_path):
    def names():
        if stores:
            return psql(stores["database_url"], "SELECT name FROM api_keys")
        with closing(sqlite3.connect(tmp_path / "data" / "runyard.db")) as database:
            return database.execute("SELECT name FROM api_keys").fetchone()[0]

    async def stored():
        async with open_database(Settings(data_dir=tmp_path / "data", **stores), may_migrate=False) as database:
            return await database.transact(check_format), names()

    mesh = await start_mesh("orchestrator", **stores)
    await mesh.user("ann")
    await mesh.stop()
    next_release.migration.write_text(next_release.written + SLOW)
    with next_release.migrate(tmp_path, **stores) as killed:
        await eventually((tmp_path / "halfway").exists)
        killed.kill()
    assert await stored() == (FORMAT, "")

    if stores:
        # Limits that an administrator may have set. The migration outlasts them, and says how far it is.
        name = stores["database_url"].rpartition("/")[2]
        psql(stores["database_url"], f"ALTER DATABASE {name} SET transaction_timeout = '3s'")
    with next_release.migrate(tmp_path, **stores) as again:
        assert NEXT in again.stderr.readline()
        assert not stores or "Still migrating after 5 s" in again.stderr.readline()
        (tmp_path / "go").touch()
        assert again.wait() == 0, again.stderr.read()
    assert await stored() == (NEXT, "+")


def test_no_other_command_migrates_a_shared_database(postgres, tmp_path):
    url = postgres.new_database()
    psql(url, gzip.decompress((HERE / "0.1.0" / "postgres.sql.gz").read_bytes()).decode())
    (tmp_path / "runyard.yaml").write_text(json.dumps({"database_url": url}))
    before = pg_dump(url, "--restrict-key=same")
    for command in (["doctor"], ["runs", "list"]):
        ended = subprocess.run([*RUNYARD, *command], cwd=tmp_path, capture_output=True, text=True)
        said = " ".join((ended.stdout + ended.stderr).split())
        assert ended.returncode and "format 0001" in said and "`runyard migrate`" in said
    assert pg_dump(url, "--restrict-key=same") == before
