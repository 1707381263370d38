import asyncio
from functools import partial

import pytest
from sqlalchemy import Column, Integer, LargeBinary, MetaData, Table, select

from runyard.kit.errors import FailedPrecondition, StartupError
from runyard.kit.sealing import open_keyring, rotate, rotation
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.kit.tables import data_keys

# A table that the sealing code has never heard of.
vault = Table("vault", MetaData(), Column("id", Integer, primary_key=True), Column("sealed_token", LargeBinary))


@pytest.fixture
async def database(stores, tmp_path):
    async with open_database(Settings(data_dir=tmp_path, **stores)) as opened:
        await opened.transact(vault.create)
        yield opened


@pytest.fixture
def start(database, tmp_path):
    def start(secret=None, *accepted, folder="data", admin_key=None, **options):
        auth = {"mesh_secret": secret, "accepted_mesh_secrets": accepted, "admin_key": admin_key}
        return open_keyring(database, Settings(data_dir=tmp_path / folder, auth=auth), **options)

    return start


async def store(keyring, number=1):
    def insert(connection):
        sealed = keyring.seal(connection, b"token-%d" % number, "vault", str(number))
        connection.execute(vault.insert().values(id=number, sealed_token=sealed))

    await keyring.database.transact(insert)


async def read(keyring):
    rows = await keyring.database.fetch(select(vault).order_by(vault.c.id))
    return [await keyring.unseal(row.sealed_token, "vault", str(row.id)) for row in rows]


async def test_a_secret_unseals_only_whole_and_for_what_it_belongs_to(start, database):
    keyring = await start("one")
    sealed = await database.transact(lambda connection: keyring.seal(connection, b"hunter2", "ab", "c"))
    assert b"hunter2" not in sealed and await keyring.unseal(sealed, "ab", "c") == b"hunter2"
    flipped = sealed[:-1] + bytes([sealed[-1] ^ 1])
    for value, *names in [(sealed, "a", "bc"), (sealed, "ab"), (flipped, "ab", "c"), (sealed[:26], "ab", "c")]:
        with pytest.raises(FailedPrecondition, match="altered"):
            await keyring.unseal(value, *names)


async def test_the_mesh_secret_rotates_with_replicas_lagging_and_rolls_back(start):
    steps = [("old",), ("old", "new"), ("new", "old"), ("new",)]
    first = await start("old")
    await store(first)
    for step in [1, 0, 1, 2, 1, 2, 3, 2, 3, 2, 1, 0, 1, 2, 3]:
        keyring = await start(*steps[step])
        assert await read(keyring) == [b"token-1"]
        assert keyring.placeholder_keys[0] == first.placeholder_keys[0]
        await rotate(keyring)
    with pytest.raises(StartupError, match=r"auth\.mesh_secret"):
        await start("old")
    assert await read(await start("new")) == [b"token-1"]


async def test_a_running_replica_puts_back_the_wrap_that_a_stale_one_took_away(start):
    await store(await start("old"))
    running = await start("new", "old")
    await start("old")
    await running.keep_wrapped()
    assert await read(await start("new")) == [b"token-1"]


async def test_data_keys_rotate_while_another_replica_seals(start, database, monkeypatch):
    monkeypatch.setattr(rotation, "BATCH", 3)
    one, other = await asyncio.gather(start("mesh"), start("mesh"))
    await asyncio.gather(*map(partial(store, other), range(10)))
    (before,) = await database.fetch(select(data_keys))
    assert await rotate(one) == 11  # With the placeholders' keys.
    await asyncio.gather(rotate(one), *map(partial(store, other), range(10, 30)), rotate(other))
    (after,) = await database.fetch(select(data_keys))
    assert after.id != before.id
    assert await read(await start("mesh")) == [b"token-%d" % number for number in range(30)]


async def test_a_start_finishes_a_rotation_that_was_cut_short_and_a_damaged_value_does_not_stop_it(start, database):
    keyring = await start("mesh")
    await store(keyring)
    (row,) = await database.fetch(select(vault))
    await database.execute(vault.insert().values(id=2, sealed_token=row.sealed_token[:-1]))
    await database.transact(lambda connection: keyring.add_key(connection, 2))
    await start("mesh")
    assert [key.generation for key in await database.fetch(select(data_keys))] == [2]
    await database.execute(vault.delete().where(vault.c.id == 2))
    assert await read(await start("mesh")) == [b"token-1"]


async def test_a_generated_secret_gives_way_to_a_configured_one(start):
    await store(await start())
    with pytest.raises(StartupError, match=r"mesh\.secret"):
        await start(folder="elsewhere")
    assert await read(await start("configured")) == [b"token-1"]
    assert await read(await start("configured", folder="elsewhere")) == [b"token-1"]


@pytest.mark.parametrize("stores", ["postgres"], indirect=True)
async def test_containers_that_keep_no_files_need_no_mesh_secret(start):
    await start(folder="a")
    await start(folder="b")
    await store(await start(folder="c", admin_key="root"))
    assert await read(await start(folder="d", admin_key="root")) == [b"token-1"]
    assert await read(await start("configured", folder="e", admin_key="root")) == [b"token-1"]
    with pytest.raises(StartupError):
        await start("wrong", folder="f", admin_key="root")


@pytest.mark.parametrize("stores", ["postgres"], indirect=True)
async def test_a_visiting_command_locks_nobody_out(start):
    await start(folder="laptop", visiting=True)
    await store(await start("old", "new"))
    assert await read(await start("old", visiting=True)) == [b"token-1"]
    with pytest.raises(FailedPrecondition, match=r"auth\.mesh_secret"):
        await read(await start(folder="laptop", visiting=True))
    assert await read(await start("new")) == [b"token-1"]
