"""SQL through SQLAlchemy Core, on SQLite or PostgreSQL."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runyard.kit.settings import Settings
from runyard.kit.sql.database import Database, Record, column_text, metadata, now, upsert
from runyard.kit.sql.restores import restored_at

__all__ = ["Database", "Record", "column_text", "metadata", "now", "open_database", "restored_at", "upsert"]


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    """Opens the configured database and brings its schema up to date."""
    from runyard.kit.sql.migrate import migrate

    database: Database
    if settings.database_url:
        from runyard.kit.sql.postgres import Postgres

        database = Postgres(settings.database_url.get_secret_value(), settings.database_connections)
    else:
        from runyard.kit.sql.sqlite import Sqlite

        database = Sqlite(settings.data_dir / "runyard.db")
    try:
        await migrate(database)
        yield database
    finally:
        await database.close()
