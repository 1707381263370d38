"""SQL through SQLAlchemy Core, on SQLite or PostgreSQL."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from sqlalchemy import Connection, exc

from runyard.kit.errors import Outage, StartupError
from runyard.kit.settings import Settings
from runyard.kit.sql.database import Database, Record, column_text, metadata, now, upsert
from runyard.kit.sql.formats import check_format
from runyard.kit.sql.migrate import Say, migrate
from runyard.kit.sql.restores import Marker, no_unnoticed_restore, notice_restore, restored_at

__all__ = [
    "Database",
    "Record",
    "column_text",
    "metadata",
    "no_unnoticed_restore",
    "now",
    "open_database",
    "restored_at",
    "upsert",
]

log = logging.getLogger(__name__)
SQLITE_FILE = "runyard.db"
INSUFFICIENT_PRIVILEGE = "42501"


@asynccontextmanager
async def open_database(
    settings: Settings, *, may_migrate: bool = True, say: Say = log.info, on_restore: Marker | None = None
) -> AsyncIterator[Database]:
    """Opens the configured database. `say` is told of a migration's progress.

    Whoever will take up runs must give `on_restore`. Without it, a restore is left for another process to notice.
    """

    def vet(connection: Connection) -> None:
        check_format(connection)
        if on_restore:
            notice_restore(connection, on_restore, synchronous_replication=settings.synchronous_replication)

    async with AsyncExitStack() as stack:
        database: Database
        try:
            if settings.database_url:
                from runyard.kit.sql.postgres import Postgres

                url = settings.database_url.get_secret_value()
                if may_migrate:
                    async with Postgres(url, 1, patient=True) as migrating:
                        await migrate(migrating, say)
                database = await stack.enter_async_context(Postgres(url, settings.database_connections, vet))
            else:
                from runyard.kit.sql.sqlite import Sqlite

                database = await stack.enter_async_context(Sqlite(settings.data_dir / SQLITE_FILE, vet))
                if may_migrate:
                    await migrate(database, say)
            await database.vet()
        except Outage as error:
            raise StartupError(error.message) from error
        except exc.DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != INSUFFICIENT_PRIVILEGE:
                raise
            raise StartupError(f"the user in database_url must own Runyard's tables: {error.orig}") from error
        yield database
