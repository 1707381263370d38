"""SQLite in WAL mode with full sync. Writes that arrive together share one commit."""

import asyncio
import queue
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Executable, NullPool, create_engine
from sqlalchemy.exc import DBAPIError, OperationalError

from runyard.kit.errors import Outage, StartupError
from runyard.kit.sharing import Threads
from runyard.kit.sql.database import Database, Parameters, Record, Vet, rows_of

T = TypeVar("T")

LEAST_FREE_BYTES = 2**20
# A read that takes longer is begun again on another thread. The clock is looked at after so many of SQLite's steps.
QUICK_SECONDS, STEPS_PER_LOOK = 0.02, 20_000


@dataclass(slots=True)
class _Write:
    work: Callable[[Connection], Any]
    # SQLite undoes a single failed statement by itself; several need a savepoint.
    compound: bool
    done: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


def _outage(error: Exception) -> Outage:
    return Outage("STORE_UNAVAILABLE", f"the database cannot be used: {getattr(error, 'orig', error)}")


def _driver(connection: Connection) -> sqlite3.Connection:
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    return driver


class Sqlite(Database):
    postgres = False

    def __init__(self, path: Path, vet: Vet = lambda _: None) -> None:
        self._folder = path.parent
        self._vet = vet
        self._loop = asyncio.get_running_loop()
        self._engine = create_engine(
            URL.create("sqlite", database=str(path)),
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
            hide_parameters=True,
            connect_args={"check_same_thread": False, "timeout": 30},
        )
        try:
            path.touch(mode=0o600)
            self._writing, self._reading = self._engine.connect(), self._engine.connect()
            for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
                self._writing.exec_driver_sql(f"PRAGMA {pragma}")
        except (OSError, DBAPIError) as error:
            raise StartupError(f"cannot open {path}: {getattr(error, 'orig', error)}") from None
        self._reader, self._slow_readers = ThreadPoolExecutor(1, "sqlite-reader"), Threads(2, "sqlite-slow-reader")
        self._quick_until = 0.0
        _driver(self._reading).set_progress_handler(lambda: time.monotonic() > self._quick_until, STEPS_PER_LOOK)
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closed = False
        self._writer = threading.Thread(target=self._write_until_closed, name="sqlite-writer", daemon=True)
        self._writer.start()

    async def fetch(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        return await self._read(rows_of, statement, parameters)

    async def vet(self) -> None:
        await self._read(self._vet)

    async def has_room(self) -> bool:
        return shutil.disk_usage(self._folder).free >= LEAST_FREE_BYTES

    async def _read(self, work: Callable[..., T], *arguments: object) -> T:
        self._check_open()
        try:
            try:
                return await self._loop.run_in_executor(self._reader, self._read_quickly, work, *arguments)
            except OperationalError as error:
                if getattr(error.orig, "sqlite_errorcode", None) != sqlite3.SQLITE_INTERRUPT:
                    raise
            return await self._slow_readers.run(self._read_apart, work, *arguments)
        except OperationalError as error:
            raise _outage(error) from error

    def _read_quickly(self, work: Callable[..., T], *arguments: object) -> T:
        self._quick_until = time.monotonic() + QUICK_SECONDS
        return work(self._reading, *arguments)

    def _read_apart(self, work: Callable[..., T], *arguments: object) -> T:
        with self._engine.connect() as connection:
            return work(connection, *arguments)

    async def execute(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        return await self._submit(lambda connection: rows_of(connection, statement, parameters), compound=False)

    async def transact(self, work: Callable[[Connection], T]) -> T:
        return await self._submit(work, compound=True)

    def _check_open(self) -> None:
        if self._closed:
            raise Outage("SHUTTING_DOWN", "this process is stopping; try again")

    def _submit(self, work: Callable[[Connection], T], compound: bool) -> asyncio.Future[T]:
        self._check_open()
        write = _Write(work, compound, self._loop.create_future())
        self._writes.put(write)
        return write.done

    def _write_until_closed(self) -> None:
        while True:
            waiting = [self._writes.get()]
            while not self._writes.empty():
                waiting.append(self._writes.get())
            if batch := [write for write in waiting if write]:
                self._commit(batch)
                self._loop.call_soon_threadsafe(self._deliver, batch)
            if waiting[-1] is None:
                return

    def _commit(self, batch: list[_Write]) -> None:
        driver = _driver(self._writing)
        try:
            driver.execute("BEGIN IMMEDIATE")
            for write in batch:
                if write.compound:
                    driver.execute("SAVEPOINT work")
                try:
                    write.result = write.work(self._writing)
                except Exception as error:
                    if not driver.in_transaction:
                        raise  # A full disk ends the whole transaction.
                    write.error = _outage(error) if isinstance(error, OperationalError) else error
                    if write.compound:
                        driver.execute("ROLLBACK TO work")
            driver.execute("COMMIT")
        except Exception as error:
            driver.rollback()
            for write in batch:
                write.error = _outage(error)

    def _deliver(self, batch: list[_Write]) -> None:
        for write in batch:
            self.write_failed |= isinstance(write.error, Outage)
            if write.done.cancelled():
                continue
            if write.error:
                write.done.set_exception(write.error)
            else:
                write.done.set_result(write.result)

    async def close(self) -> None:
        self._closed = True
        self._writes.put(None)
        await asyncio.to_thread(self._writer.join)
        self._reader.shutdown()
        self._reading.close()
        self._writing.close()
