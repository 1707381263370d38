"""PostgreSQL through asyncpg."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import asyncpg
from sqlalchemy import Connection, Executable, exc
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from runyard.kit.errors import Outage, StartupError
from runyard.kit.sql.database import Database, Parameters, Record, rows_of

T = TypeVar("T")

# SQLSTATE classes that pass: connection, transaction state, login, deadlock, resources, shutdown, I/O.
PASSING_STATES = ("08", "25", "28", "3D", "40", "53", "55", "57", "58")
# A frozen replica's open transaction must not keep its successor waiting longer than a lease.
SERVER_SETTINGS = {"application_name": "runyard", "idle_in_transaction_session_timeout": "4s"}


class Postgres(Database):
    postgres = True

    def __init__(self, url: str, connections: int) -> None:
        if not url.startswith(("postgresql://", "postgres://")):
            raise StartupError("database_url must start with postgresql://; leave it out to use SQLite")

        async def connect() -> Any:
            # asyncpg reads libpq's URL options, such as sslmode, which SQLAlchemy's own parser refuses.
            return await asyncpg.connect(url, timeout=5, command_timeout=60, server_settings=SERVER_SETTINGS)

        self._single = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=connect,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            max_overflow=0,
            hide_parameters=True,
        )
        self._compound = self._single.execution_options(isolation_level="READ COMMITTED")
        self._running: set[asyncio.Task[Any]] = set()

    async def fetch(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        try:
            return await self.execute(statement, parameters)
        except Outage:
            # After a restart, the first use finds the pool's connections dead and renews them.
            return await self.execute(statement, parameters)

    async def execute(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        return await self._uncancelled(self._single, lambda connection: rows_of(connection, statement, parameters))

    async def transact(self, work: Callable[[Connection], T]) -> T:
        return await self._uncancelled(self._compound, work)

    async def _uncancelled(self, engine: AsyncEngine, work: Callable[[Connection], T]) -> T:
        task = asyncio.create_task(self._run(engine, work))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return await asyncio.shield(task)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may have left, and then asyncio would log an outage as a bug.

    @staticmethod
    async def _run(engine: AsyncEngine, work: Callable[[Connection], T]) -> T:
        try:
            async with engine.begin() as connection:
                return await connection.run_sync(work)
        except (OSError, exc.TimeoutError, exc.DBAPIError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            cause = getattr(error, "orig", error)
            state = getattr(cause, "sqlstate", None)
            if state and not state.startswith(PASSING_STATES):
                raise
            raise Outage("STORE_UNAVAILABLE", f"the database cannot be used: {cause or 'it timed out'}") from error

    async def close(self) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=5)
        await self._single.dispose()
