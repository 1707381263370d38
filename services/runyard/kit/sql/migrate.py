"""Applies the one Alembic history, under a lock."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from runyard.kit.errors import Outage, StartupError
from runyard.kit.sql.database import Database

MIGRATIONS = Path(__file__).parent.parent / "migrations"
# Each file is named after its revision, so an up-to-date start need not import Alembic.
REVISIONS = sorted(path.name.partition("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
POSTGRES_LOCK = int.from_bytes(b"runyard")


async def migrate(database: Database) -> None:
    try:
        await database.transact(upgrade)
    except Outage as error:
        raise StartupError(error.message) from None


def upgrade(connection: Connection) -> None:
    # SQLite's write transaction is already a lock.
    if connection.dialect.name == "postgresql":
        connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = '60s'"))
        connection.execute(text(f"SELECT pg_advisory_xact_lock({POSTGRES_LOCK})"))
    stored = None
    if inspect(connection).has_table("alembic_version"):
        stored = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if stored == REVISIONS[-1]:
        return
    if stored is not None and stored not in REVISIONS:
        raise StartupError(
            f"the database is at format {stored}, from a newer Runyard; this one knows up to {REVISIONS[-1]}. "
            "Nothing was changed."
        )
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")
