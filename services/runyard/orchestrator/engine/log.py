"""A run's log, as its owner reads and appends to it.

An append is buffered, and everything is flushed before the run next touches the world. The stored log is always a
prefix of what the strategy has seen, so a step's result and the next step's start can share one commit.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NoReturn

from sqlalchemy import Connection, Integer, LargeBinary, bindparam, select

from runyard.kit.messages import add_usage
from runyard.kit.retry import patiently
from runyard.kit.sql import Database, Record, upsert
from runyard.orchestrator.engine.tables import run_log, runs
from runyard.v1.log_pb2 import LogBatch, LogEntry, RunSpec
from runyard.v1.message_pb2 import Usage
from runyard.v1.run_pb2 import RunEvent

logger = logging.getLogger(__name__)

# How long an entry waits for company when nobody flushes it.
LINGER_SECONDS = 0.005
READ_BATCHES = 100
MAX_SEQUENCE = 2**31 - 1

# The row lock makes a claim wait for an append in progress, so a new owner reads all that will ever be there.
_UNDER_EPOCH = (
    select(runs.c.id, bindparam("last", type_=Integer()), bindparam("batch", type_=LargeBinary()))
    .where(runs.c.id == bindparam("run"), runs.c.epoch == bindparam("held_epoch"))
    .with_for_update(key_share=True)
)
_INSERT = upsert(run_log).from_select(["run_id", "sequence", "data"], _UNDER_EPOCH)
# A conflict can only be this owner's own append, whose reply was lost.
_APPEND = _INSERT.on_conflict_do_update(
    index_elements=["run_id", "sequence"], set_={"data": _INSERT.excluded.data}
).returning(run_log.c.sequence)
_OF_RUN = select(run_log.c.sequence, run_log.c.data).where(run_log.c.run_id == bindparam("run"))
_READ = _OF_RUN.where(run_log.c.sequence > bindparam("after")).order_by(run_log.c.sequence).limit(READ_BATCHES)
_READ_SPEC = _OF_RUN.where(run_log.c.sequence == 0)
_READ_LAST = _OF_RUN.order_by(run_log.c.sequence.desc()).limit(1)


async def read_log(database: Database, run_id: str, after: int = 0) -> AsyncIterator[LogEntry]:
    while True:
        rows = await database.fetch(_READ, {"run": run_id, "after": min(after, MAX_SEQUENCE)})
        for row in rows:
            for entry in LogBatch.FromString(row.data).entries:
                if entry.event.sequence > after:
                    yield entry
        if len(rows) < READ_BATCHES:
            return
        after = rows[-1].sequence


async def read_spec(database: Database, run_id: str) -> RunSpec:
    return RunSpec.FromString(b"".join(row.data for row in await database.fetch(_READ_SPEC, {"run": run_id})))


async def read_last_event(database: Database, run_id: str) -> RunEvent | None:
    row = await database.fetch_one(_READ_LAST, {"run": run_id})
    return LogBatch.FromString(row.data).entries[-1].event if row else None


async def until_cancelled() -> NoReturn:
    while True:
        await asyncio.Future()


class RunLog:
    def __init__(
        self,
        database: Database,
        run: Record,
        on_stored: Callable[[Sequence[RunEvent]], None],
        on_lost: Callable[[], object],
    ) -> None:
        self._database = database
        self._run = run
        self._on_stored = on_stored
        self._on_lost = on_lost
        self.entries: list[LogEntry] = []
        self.steps: dict[str, list[LogEntry]] = {}
        self.usage = Usage()
        self.stored = 0
        self._riders: list[Callable[[Connection], object]] = []
        self._writer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def load(self) -> None:
        """Call it only after the claim: until then the last owner may still append."""

        async def read_the_rest() -> None:
            async for entry in read_log(self._database, self._run.id, len(self.entries)):
                self._index(entry)

        await patiently(read_the_rest)
        self.stored = len(self.entries)

    def events(self, kind: str) -> Iterator[Any]:
        return (getattr(entry.event, kind) for entry in self.entries if entry.event.WhichOneof("kind") == kind)

    def _index(self, entry: LogEntry) -> None:
        event = entry.event
        self.entries.append(entry)
        if event.step:
            self.steps.setdefault(event.step, []).append(entry)
        if (kind := event.WhichOneof("kind")) in ("model_finished", "model_failed"):
            add_usage(self.usage, getattr(event, kind).usage)

    def append(self, entry: LogEntry, rider: Callable[[Connection], object] | None = None) -> None:
        """A `rider` commits with the entry, under the epoch. It must be safe to repeat."""
        entry.event.run_id, entry.event.sequence = self._run.id, len(self.entries) + 1
        entry.event.time.seconds, entry.event.time.nanos = divmod(time.time_ns(), 10**9)
        self._index(entry)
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

    def _start_writing(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        # One append at a time: a later one must not land after an earlier one was refused.
        if self._writer is None and not self._closed and self.stored < len(self.entries):
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        batch, riders, self._riders = self.entries[self.stored :], self._riders, []
        data = LogBatch(entries=batch).SerializeToString()
        parameters = {"run": self._run.id, "held_epoch": self._run.epoch, "last": len(self.entries), "batch": data}

        def with_riders(connection: Connection) -> bool:
            if connection.scalar(_APPEND, parameters) is None:
                return False
            for rider in riders:
                rider(connection)
            return True

        async def attempt() -> object:
            return await (
                self._database.transact(with_riders) if riders else self._database.execute(_APPEND, parameters)
            )

        try:
            accepted = await patiently(attempt)
        except Exception:
            logger.exception("an append failed; the run resumes when its lease ends")
            accepted = False
        self._writer = None
        if accepted:
            self.stored += len(batch)
            self._on_stored([entry.event for entry in batch])
            self._start_writing()
        else:
            self._closed = True
            self._on_lost()

    def close(self) -> None:
        self._closed = True
        if self._writer:
            self._writer.cancel()
