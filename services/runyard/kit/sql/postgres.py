"""PostgreSQL through asyncpg, directly or behind a pooler."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import asyncpg
from sqlalchemy import Connection, Engine, Executable, create_engine, exc, text
from sqlalchemy.util import await_, greenlet_spawn

from runyard.kit.errors import Outage
from runyard.kit.ids import new_id
from runyard.kit.sql.database import Database, Parameters, Record, Vet, rows_of
from runyard.kit.sql.libpq import parse_url

T = TypeVar("T")

# SQLSTATE classes that pass: connection, transaction state, login, deadlock, resources, shutdown, I/O.
PASSING_STATES = ("08", "25", "28", "3D", "40", "53", "55", "57", "58")
# The disk is full or failing, or the database is read-only.
UNWRITABLE_STATES = ("53100", "58030", "25006")
# A table or a column is missing, as in the middle of a restore.
MISSING_STATES = ("42P01", "42703")
STATEMENT_SECONDS, RECYCLE_SECONDS = 60, 200
# A frozen replica's open transaction must not keep its successor waiting longer than a lease.
IDLE_LIMIT = "idle_in_transaction_session_timeout = '2s'"
_WRITABLE = text("SELECT current_setting('transaction_read_only') = 'off'")


class _Connection(asyncpg.Connection):  # type: ignore[misc]
    async def prepare(self, query: str, *, name: str | None = None, **options: Any) -> Any:
        """The server keeps a statement's plan only under a name, and planning costs more than most statements do.

        A query with a LIMIT gets none, since the best way to its first rows depends on the values that it is given.
        """
        if name is None:
            name = "" if "LIMIT" in query else new_id("statement")
        return await super().prepare(query, name=name, **options)


async def _twice(repeatable: Callable[[], Awaitable[T]]) -> T:
    """After a restart or a cut, the first use finds the pool's connections dead and renews them."""
    try:
        return await repeatable()
    except Outage:
        return await repeatable()


class Postgres(Database):
    postgres = True

    def __init__(self, url: str, connections: int, vet: Vet = lambda _: None, *, patient: bool = False) -> None:
        """`vet` is run before a connection's first use, and again after an outage. `patient` lifts the time limit."""
        self._target = parse_url(url)
        self._vet = vet
        self._statement_seconds = None if patient else STATEMENT_SECONDS
        self._behind_pooler = False
        self._outages = 0
        self._single, self._reserved = self._pool(connections), self._pool(1)
        self._compound = self._single.execution_options(isolation_level="READ COMMITTED")
        self._running: set[asyncio.Task[Any]] = set()

    def _pool(self, connections: int) -> Engine:
        """For use on a greenlet. SQLAlchemy's async engine would start three, and a task, for each statement."""
        return create_engine(
            "postgresql+asyncpg://",
            creator=self._connect,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            max_overflow=0,
            # The last connection used has the statements prepared, and its server process is in the CPU's caches.
            pool_use_lifo=True,
            # So others may lie idle for long, and a firewall drops those without a word.
            pool_recycle=RECYCLE_SECONDS,
            hide_parameters=True,
        )

    def _connect(self) -> Any:
        connection = await_(self._open())

        async def opened() -> Any:
            return connection

        # A pooler may give each transaction another session, where no named statement or earlier SET is known.
        unnamed = {"prepared_statement_cache_size": 0, "prepared_statement_name_func": lambda: ""}
        driver = self._single.dialect.loaded_dbapi
        return driver.connect(async_creator_fn=opened, **(unnamed if self._behind_pooler else {}))

    async def _open(self) -> Any:
        try:
            # SQLAlchemy keeps the prepared statements, so asyncpg need keep none.
            connection = await asyncpg.connect(
                self._target.dsn,
                timeout=self._target.timeout,
                command_timeout=self._statement_seconds,
                statement_cache_size=0,
                connection_class=_Connection,
            )
        except ValueError as error:
            # Python's own messages quote the text, which may be part of a password.
            cause = error if isinstance(error, asyncpg.InterfaceError | OSError) else "its host or port is malformed"
            raise Outage("STORE_UNAVAILABLE", f"database_url cannot be used: {cause}") from None
        except asyncpg.PostgresError as error:
            raise Outage("STORE_UNAVAILABLE", f"the database cannot be used: {error}") from error
        try:
            # A pooler greets its clients with a process id of its own making.
            same = await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}")
            self._behind_pooler |= same != "SELECT 1"
            if not self._behind_pooler:
                await connection.execute(f"SET {IDLE_LIMIT}")
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def fetch(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        return await _twice(partial(self.execute, statement, parameters))

    async def execute(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        return await self._uncancelled(self._single, lambda connection: rows_of(connection, statement, parameters))

    async def execute_first(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        work = partial(rows_of, statement=statement, parameters=parameters)
        return await _twice(partial(self._uncancelled, self._reserved, work))

    async def transact(self, work: Callable[[Connection], T]) -> T:
        return await self._uncancelled(self._compound, lambda connection: self._in_transaction(connection, work))

    def _in_transaction(self, connection: Connection, work: Callable[[Connection], T]) -> T:
        if self._behind_pooler:
            connection.exec_driver_sql(f"SET LOCAL {IDLE_LIMIT}")
        return work(connection)

    async def vet(self) -> None:
        await _twice(partial(self.transact, self._vetted))

    def _vetted(self, connection: Connection) -> None:
        try:
            self._vet(connection)
        except exc.DBAPIError as error:
            raise Outage("STORE_UNAVAILABLE", f"the database cannot be used: {error.orig}") from error

    async def has_room(self) -> bool:
        """No server tells of its free space, but hosts make a database read-only as it fills."""
        return bool((await self.fetch(_WRITABLE))[0][0])

    async def _uncancelled(self, engine: Engine, work: Callable[[Connection], T]) -> T:
        task = asyncio.create_task(self._run(engine, work))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return await asyncio.shield(task)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may have left, and then asyncio would log an outage as a bug.

    def _commit(self, engine: Engine, work: Callable[[Connection], T]) -> T:
        while True:
            with engine.connect() as connection:
                outages = self._outages
                if connection.info.get("vetted after") == outages:
                    with connection.begin():
                        return work(connection)
                with connection.execution_options(isolation_level="READ COMMITTED").begin():
                    self._in_transaction(connection, self._vetted)
                connection.info["vetted after"] = outages

    async def _run(self, engine: Engine, work: Callable[[Connection], T]) -> T:
        try:
            return await greenlet_spawn(self._commit, engine, work)
        except Outage:
            self._outages += 1
            raise
        except (OSError, exc.TimeoutError, exc.DBAPIError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            cause = getattr(error, "orig", error)
            state = getattr(cause, "sqlstate", None)
            if state in MISSING_STATES:
                await self.vet()
            if state and not state.startswith(PASSING_STATES):
                raise
            self._outages += 1
            self.write_failed |= state in UNWRITABLE_STATES
            raise Outage("STORE_UNAVAILABLE", f"the database cannot be used: {str(cause) or 'it timed out'}") from error

    async def close(self) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=5)
        await greenlet_spawn(self._single.dispose)
        await greenlet_spawn(self._reserved.dispose)
