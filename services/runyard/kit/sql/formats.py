"""Which formats of the database this release can use."""

from pathlib import Path

from sqlalchemy import Connection, column, inspect, select, table

from runyard.kit.errors import Outage
from runyard.kit.sql.tables import compatibility

MIGRATIONS = Path(__file__).parent.parent / "migrations"
# Each file is named after its revision, so an up-to-date start need not import Alembic.
REVISIONS = sorted(path.name.partition("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
FORMAT = REVISIONS[-1]

_STORED = select(table("alembic_version", column("version_num")))
IN_THIS_FORMAT = _STORED.where(column("version_num") == FORMAT)


class WrongFormat(Outage):
    def __init__(self, message: str) -> None:
        super().__init__("STORE_UNAVAILABLE", message)


def stored_format(connection: Connection) -> str | None:
    """Nothing for a database that Runyard has never used."""
    return connection.scalar(_STORED) if inspect(connection).has_table("alembic_version") else None


def is_behind(stored: str | None) -> bool:
    return stored is None or stored in REVISIONS[:-1]


def check_format(connection: Connection) -> str:
    """Gives the database's format, which is this release's, or the next one's if that lets this release read it."""
    stored = stored_format(connection)
    if stored is None or is_behind(stored):
        state = f"is at format {stored}" if stored else "has no Runyard tables"
        raise WrongFormat(
            f"the database {state}, and this release needs format {FORMAT}. Nothing was changed: only "
            "`runyard migrate` and `runyard serve` migrate it."
        )
    is_next = stored == f"{int(FORMAT) + 1:04}"
    if stored != FORMAT and not (is_next and connection.scalar(select(compatibility.c.oldest_reader <= FORMAT))):
        raise WrongFormat(
            f"the database is at format {stored}, from a newer Runyard; this one knows up to {FORMAT}. "
            "Nothing was changed."
        )
    return stored
