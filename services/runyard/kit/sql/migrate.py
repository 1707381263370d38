"""Applies the one Alembic history in one transaction, so a migration that is killed has changed nothing."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from sqlalchemy import Connection, event, text

from runyard.kit.errors import Outage, StartupError
from runyard.kit.sql.database import Database
from runyard.kit.sql.formats import FORMAT, MIGRATIONS, is_behind, stored_format
from runyard.kit.sql.restores import begin_lineage
from runyard.kit.sql.tables import compatibility

Say: TypeAlias = Callable[[str], object]

POSTGRES_LOCK = int.from_bytes(b"runyard")
PROGRESS_SECONDS = 5
DEADLOCK, DEADLOCK_TRIES = "40P01", 30
# No limit of the server's or the role's may end a migration, but the server must notice soon that its client has gone.
PATIENCE = text("""
    SELECT set_config(name, value, true) FROM pg_settings JOIN (VALUES
        ('statement_timeout', '0'), ('lock_timeout', '0'), ('transaction_timeout', '0'),
        ('idle_in_transaction_session_timeout', '0'), ('client_connection_check_interval', '1s'),
        ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '4')
    ) AS wanted (name, value) USING (name)
""")


async def migrate(database: Database, say: Say) -> None:
    abandoned = threading.Event()

    def work(connection: Connection) -> None:
        if connection.dialect.name == "postgresql":
            connection.execute(PATIENCE)
        if is_behind(stored := stored_format(connection)):
            # Making a new database's tables is nothing to report.
            with _progress(connection, say if stored else lambda _: None, abandoned):
                upgrade(connection)

    try:
        for tries in itertools.count(1):
            try:
                return await database.transact(work)
            except Outage as error:
                # The release that is still serving may take the same locks in another order.
                cause = getattr(error.__cause__, "orig", None)
                if getattr(cause, "sqlstate", None) != DEADLOCK or tries == DEADLOCK_TRIES:
                    raise
    finally:
        abandoned.set()


def upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    # SQLite's write transaction is already a lock.
    if connection.dialect.name == "postgresql":
        connection.execute(text(f"SELECT pg_advisory_xact_lock({POSTGRES_LOCK})"))
    if not is_behind(stored_format(connection)):
        return
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, FORMAT)
    newest = ScriptDirectory.from_config(config).get_revision(FORMAT)
    oldest_reader = getattr(newest.module, "oldest_reader", newest.down_revision)
    connection.execute(compatibility.update().values(oldest_reader=oldest_reader))
    begin_lineage(connection)


@contextmanager
def _progress(connection: Connection, say: Say, abandoned: threading.Event) -> Iterator[None]:
    began, done, count, latest = time.monotonic(), threading.Event(), 0, "starting"

    def before_statement(_connection: Connection, _cursor: Any, statement: str, *_: Any) -> None:
        nonlocal count, latest
        if abandoned.is_set():
            raise StartupError("the migration was stopped, and nothing was changed")
        count, latest = count + 1, statement

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            doing = "waiting for another process's migration" if "advisory" in latest else " ".join(latest.split())
            say(f"Still migrating after {time.monotonic() - began:.0f} s, at statement {count}: {doing[:70]}")

    say(f"Migrating the database to format {FORMAT}. If this is stopped, nothing is changed.")
    event.listen(connection, "before_cursor_execute", before_statement)
    # A thread, since a migration's own computing holds up the event loop.
    threading.Thread(target=report, name="migration-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        event.remove(connection, "before_cursor_execute", before_statement)
