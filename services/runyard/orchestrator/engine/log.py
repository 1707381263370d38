"""A run's log, as its owner reads and appends to it.

An append is buffered, and everything is flushed before the run next touches the world. The stored log is always a
prefix of what the strategy has seen, so a step's result and the next step's start can share one commit.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NoReturn, TypeAlias, TypeVar

from sqlalchemy import Connection, Integer, LargeBinary, bindparam, select

from runyard.kit import payloads
from runyard.kit.messages import copy_into
from runyard.kit.retry import patiently
from runyard.kit.sql import Database, Record, no_unnoticed_restore, upsert
from runyard.orchestrator.engine.leases import claim_on
from runyard.orchestrator.engine.stalls import Stalls
from runyard.orchestrator.engine.tables import run_log, runs
from runyard.orchestrator.engine.waits import owner_of
from runyard.v1.log_pb2 import LogBatch, LogEntry, RunSpec
from runyard.v1.run_pb2 import RunEvent

T = TypeVar("T")
# Work that commits with an entry, under the owner's epoch. It must be safe to repeat.
Rider: TypeAlias = Callable[[Connection], object]

logger = logging.getLogger(__name__)

# How long an entry waits for company when nobody flushes it.
LINGER_SECONDS = 0.005
READ_BATCHES = 100
MAX_SEQUENCE = 2**31 - 1

# The row lock makes a claim wait for an append in progress, so a new owner reads all that will ever be there.
_UNDER_EPOCH = (
    select(runs.c.id, bindparam("last", type_=Integer()), bindparam("data", type_=LargeBinary()))
    .where(runs.c.id == bindparam("run"), runs.c.epoch == bindparam("held_epoch"), no_unnoticed_restore())
    .with_for_update(key_share=True)
)
_INSERT = upsert(run_log).from_select(["run_id", "sequence", "batch"], _UNDER_EPOCH)
# A conflict can only be this owner's own append, whose reply was lost. The count of signals comes back with each
# append, so an owner learns of a cancellation or a message before its next call, even while Redis is down.
_APPEND = _INSERT.on_conflict_do_update(
    index_elements=["run_id", "sequence"], set_={"batch": _INSERT.excluded.batch}
).returning(select(runs.c.signals).where(runs.c.id == bindparam("run")).scalar_subquery())
_OF_RUN = select(run_log.c.sequence, run_log.c.batch).where(run_log.c.run_id == bindparam("run"))
_READ = _OF_RUN.where(run_log.c.sequence > bindparam("after")).order_by(run_log.c.sequence).limit(READ_BATCHES)
_READ_SPEC = _OF_RUN.where(run_log.c.sequence == 0)
_READ_LAST = _OF_RUN.order_by(run_log.c.sequence.desc()).limit(1)


async def read_log(database: Database, run: Record, after: int = 0) -> AsyncIterator[LogEntry]:
    while True:
        rows = await database.fetch(_READ, {"run": run.id, "after": min(after, MAX_SEQUENCE)})
        for batch in await payloads.unpack(database, owner_of(run), LogBatch, [row.batch for row in rows]):
            for entry in batch.entries:
                if entry.event.sequence > after:
                    yield entry
        if len(rows) < READ_BATCHES:
            return
        after = rows[-1].sequence


async def read_spec(database: Database, run: Record) -> RunSpec:
    row = await database.fetch_one(_READ_SPEC, {"run": run.id})
    [spec] = await payloads.unpack(database, owner_of(run), RunSpec, [row.batch if row else b""])
    return spec


async def read_last_event(database: Database, run: Record) -> RunEvent | None:
    rows = await database.fetch(_READ_LAST, {"run": run.id})
    batches = await payloads.unpack(database, owner_of(run), LogBatch, [row.batch for row in rows])
    return batches[0].entries[-1].event if batches else None


def _packed(entries: Sequence[LogEntry]) -> payloads.Packed:
    batch = LogBatch()
    copy_into(batch.entries, entries)
    return payloads.pack(batch)


async def until_cancelled() -> NoReturn:
    while True:
        await asyncio.Future()


class RunLog:
    def __init__(
        self,
        database: Database,
        run: Record,
        stalls: Stalls,
        on_stored: Callable[[Sequence[RunEvent], int], None],
        on_lost: Callable[[], object],
    ) -> None:
        self._database, self._run, self._stalls = database, run, stalls
        self._on_stored, self._on_lost = on_stored, on_lost
        self.entries: list[LogEntry] = []
        self.stored = 0
        self._tries = 0
        self._riders: list[Rider] = []
        self._writer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    @property
    def failing(self) -> bool:
        return self._tries > 1

    async def load(self) -> Sequence[LogEntry]:
        """Call it only after the claim: until then the last owner may still append."""

        async def read_the_rest() -> None:
            async for entry in read_log(self._database, self._run, len(self.entries)):
                self.entries.append(entry)

        await patiently(read_the_rest)
        self.stored = len(self.entries)
        return self.entries

    def append(self, entry: LogEntry, rider: Rider | None = None) -> None:
        entry.event.run_id, entry.event.sequence = self._run.id, len(self.entries) + 1
        entry.event.time.seconds, entry.event.time.nanos = divmod(time.time_ns(), 10**9)
        entry.stalled_seconds = self._stalls.take()
        self.entries.append(entry)
        if rider:
            self._riders.append(rider)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(LINGER_SECONDS, self._start_writing)

    async def flush(self) -> None:
        """Returns once all appends so far are durable. It waits out an outage, and never returns if the run is lost."""
        target = len(self.entries)
        while self.stored < target:
            self._start_writing()
            await (asyncio.shield(self._writer) if self._writer else until_cancelled())

    async def flush_and(self, work: Callable[[Connection], T]) -> T:
        """Does the work once all appends so far are in: in the same commit, if some are still to be written."""
        if self._writer or self.stored == len(self.entries):
            await self.flush()
            return await patiently(lambda: self._database.transact(work))
        results: list[T] = []
        self._riders.append(lambda connection: results.append(work(connection)))
        await self.flush()
        return results[-1]

    def _start_writing(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        # One append at a time: a later one must not land after an earlier one was refused.
        if self._writer is None and not self._closed and self.stored < len(self.entries):
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        batch, riders, self._riders = self.entries[self.stored :], self._riders, []
        packed = _packed(batch)
        parameters = {**claim_on(self._run), "last": len(self.entries), "data": packed.data}

        def with_riders(connection: Connection) -> Sequence[Record]:
            if accepted := connection.execute(_APPEND, parameters).all():
                payloads.keep(connection, owner_of(self._run), self._run.id, packed)
                for rider in riders:
                    rider(connection)
            return accepted

        async def attempt() -> Sequence[Record]:
            self._tries += 1
            if riders or packed.payloads:
                return await self._database.transact(with_riders)
            return await self._database.execute(_APPEND, parameters)

        try:
            accepted = await patiently(attempt)
        except Exception:
            logger.exception("an append failed; the run resumes from its log")
            accepted = ()
        self._writer, self._tries = None, 0
        if accepted:
            self.stored += len(batch)
            self._stalls.written()
            self._on_stored([entry.event for entry in batch], accepted[0][0])
            self._start_writing()
        else:
            self._closed = True
            self._on_lost()

    def close(self) -> None:
        self._closed, self.entries, self._riders = True, [], []
        if self._writer:
            self._writer.cancel()
