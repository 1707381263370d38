"""Replaces the data key while the mesh serves. Each transaction stands alone, so a crash only delays the end."""

from collections.abc import Iterator
from functools import partial

from sqlalchemy import ColumnClause, Connection, LargeBinary, TableClause, column, func, inspect, select, table, text

from runyard.kit.sealing.cipher import HEADER_BYTES, ID_BYTES, NO_KEY
from runyard.kit.sealing.keyring import REAL_KEYS, Keyring
from runyard.kit.tables import data_keys

BATCH = 200
PREFIX = "sealed_"
_BINARY_COLUMNS = {
    "sqlite": "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
    "WHERE t.type = 'table' AND c.type = 'BLOB'",
    "postgresql": "SELECT table_name, column_name FROM information_schema.columns "
    "WHERE table_schema = ANY(current_schemas(false)) AND data_type = 'bytea'",
}

SealedColumn = tuple[TableClause, ColumnClause[bytes]]


async def rotate(keyring: Keyring) -> int:
    """Adds a key and retires all others. Gives the number of values that were sealed anew."""

    def add(connection: Connection) -> None:
        keyring.newest(connection)  # A process that cannot open the old key must not add one.
        keyring.add_key(connection, connection.execute(REAL_KEYS).all()[0].generation + 1)

    await keyring.database.transact(add)
    return await retire_old_keys(keyring)


async def retire_old_keys(keyring: Keyring) -> int:
    database, resealed = keyring.database, 0
    old_keys = (await database.fetch(select(data_keys.c.id).order_by(data_keys.c.generation)))[:-1]
    columns = await database.transact(lambda connection: list(_sealed_columns(connection))) if old_keys else []
    for old in old_keys:
        changed: list[str] = []
        while batch := await database.transact(partial(_reseal_or_retire, keyring, columns, old.id)):
            changed += batch
        resealed += len(changed)
        # Both databases keep the earlier state of a row in their files for a while.
        if not database.postgres:
            await database.fetch(text("PRAGMA wal_checkpoint(TRUNCATE)"))
        elif old.id == NO_KEY:
            for name in set(changed):
                await database.execute(text(f'VACUUM (FULL, ANALYZE) "{name}"'))
    return resealed


def _sealed_columns(connection: Connection) -> Iterator[SealedColumn]:
    """Each with its table, which has the primary key's columns and that one."""
    for name, column_name in connection.execute(text(_BINARY_COLUMNS[connection.dialect.name])).all():
        if column_name.startswith(PREFIX):
            key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            sealed = column(column_name, LargeBinary)
            yield table(name, *map(column, key), sealed), sealed


def _reseal_or_retire(
    keyring: Keyring, columns: list[SealedColumn], key_id: bytes, connection: Connection
) -> list[str]:
    """Seals some of the key's values anew and gives the table of each, or deletes the key if it has none."""
    this = data_keys.c.id == key_id
    # This waits for every transaction that is still sealing with the key.
    if (row := connection.execute(select(data_keys).where(this).with_for_update()).first()) is None:
        return []
    old, new = None if key_id == NO_KEY else keyring.open(row), keyring.newest(connection)
    for holder, sealed in columns:
        under_old = select(holder).where(func.substr(sealed, 1, ID_BYTES, type_=LargeBinary) == key_id)
        if rows := connection.execute(under_old.limit(BATCH)).all():
            for values in rows:
                value, owner = values[-1], values[-1][ID_BYTES:HEADER_BYTES]
                secret = old.unseal(value, owner) if old else value[HEADER_BYTES:]
                # A damaged value stays as unreadable as it was, and does not hold up the rest.
                anew = new.id + value[ID_BYTES:] if secret is None else new.seal(secret, owner)
                unchanged = (each == stored for each, stored in zip(holder.c, values, strict=True))
                connection.execute(holder.update().where(*unchanged).values({sealed: anew}))
            return [holder.name] * len(rows)
    connection.execute(data_keys.delete().where(this))
    return []
