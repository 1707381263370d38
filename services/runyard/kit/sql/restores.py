"""Notices that a PostgreSQL database may have lost commits.

The `lineage` row says in which database, table and transaction it was written. A dump carries that text, but loading
it writes the row anew, so the two disagree. Restarts, crash recovery and VACUUM FULL change neither. A promotion or a
point-in-time recovery keeps the row, and starts a new timeline. A disk snapshot keeps everything, and cannot be seen.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeAlias

from sqlalchemy import Boolean, Connection, literal_column, select, text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from runyard.kit.errors import Outage
from runyard.kit.sql.database import metadata, now
from runyard.kit.sql.tables import lineage

log = logging.getLogger(__name__)

# Makes the work that may have gone further than the database knows ask before it writes.
Marker: TypeAlias = Callable[[Connection], None]

_DATABASE = "(SELECT oid FROM pg_database WHERE datname = current_database())"
_SAME_ORIGIN = f"lineage.origin = concat_ws('/', {_DATABASE}, lineage.tableoid, lineage.xmin)"
_NEW_ORIGIN = f"concat_ws('/', {_DATABASE}, lineage.tableoid, mod(txid_current(), 4294967296))"
# A WAL file's name starts with its timeline. Aurora has no such files.
_TIMELINE = (
    "CASE WHEN to_regproc('aurora_version') IS NULL THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) ELSE '' END"
)
_SAME_TIMELINE = f"lineage.timeline = {_TIMELINE}"
_COMPARE = text(f"SELECT {_SAME_ORIGIN} AS same_origin, {_SAME_TIMELINE} AS same_timeline FROM lineage")
_WITHOUT_KEY = text(
    "SELECT name FROM unnest(CAST(:tables AS text[])) AS name WHERE to_regclass(name) IS NOT NULL "
    "AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = to_regclass(name) AND contype = 'p')"
)


class no_unnoticed_restore(FunctionElement[bool]):
    """A condition for a statement that must not act on a restored database before its runs have been marked.

    A new connection is checked before its first use, but one can outlive a restore, as it does behind a pooler.
    """

    type = Boolean()
    inherit_cache = True


@compiles(no_unnoticed_restore, "sqlite")
def _on_sqlite(*_: Any, **__: Any) -> str:
    return "1"


@compiles(no_unnoticed_restore, "postgresql")
def _on_postgres(*_: Any, **__: Any) -> str:
    return f"EXISTS (SELECT FROM lineage WHERE {_SAME_ORIGIN} AND {_SAME_TIMELINE})"


def restored_at(connection: Connection) -> float | None:
    """When the database was last found to be restored, on its own clock. What was due before may have been done."""
    moment: float | None = connection.scalar(select(lineage.c.restored_at))
    return moment


def begin_lineage(connection: Connection) -> None:
    if connection.scalar(select(lineage.c.origin)) is None:
        _stamp(connection)


def record_restore(connection: Connection, mark: Marker) -> None:
    _stamp(connection, restored_at=now())
    mark(connection)


def notice_restore(connection: Connection, mark: Marker, *, synchronous_replication: bool) -> None:
    if connection.dialect.name != "postgresql" or all(connection.execute(_COMPARE).first() or [False]):
        return
    # A dump adds a table's key after its rows. Marking any sooner would miss the runs that are yet to be loaded.
    tables = [name for name, table in metadata.tables.items() if table.primary_key]
    if connection.scalar(_WITHOUT_KEY, {"tables": tables}):
        raise Outage("STORE_UNAVAILABLE", "the database is being restored, or its restore was cut short")
    # Other processes notice at the same moment, and only the first marks.
    connection.execute(select(lineage).with_for_update())
    same_origin, same_timeline = connection.execute(_COMPARE).one()
    if not same_origin or not (same_timeline or synchronous_replication):
        cause = "is on a new timeline" if same_origin else "was restored from a dump"
        log.warning("the database %s and may have lost commits, so its unfinished runs ask before each write", cause)
        record_restore(connection, mark)
    elif not same_timeline:
        _stamp(connection)


def _stamp(connection: Connection, **columns: Any) -> None:
    if connection.dialect.name == "postgresql":
        columns |= {"origin": literal_column(_NEW_ORIGIN), "timeline": literal_column(_TIMELINE)}
    if columns:
        connection.execute(lineage.update().values(columns))
