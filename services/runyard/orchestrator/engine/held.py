"""A run while this replica holds it: all that a step may ask of the engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from sqlalchemy import Connection

from runyard.kit.errors import RunyardError
from runyard.kit.ids import new_id
from runyard.kit.messages import seconds_of, timestamp
from runyard.kit.retry import time_to_retry
from runyard.kit.sql import Record
from runyard.orchestrator.engine import waits
from runyard.orchestrator.engine.branches import Abandoned, Branches, Fork, current_fork, in_doomed_branch
from runyard.orchestrator.engine.fold import Fold, Place, Step
from runyard.orchestrator.engine.log import Rider, RunLog, until_cancelled
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.message_pb2 import Error

# A shorter delay is spent on the replica.
PARK_DELAY_SECONDS = 1


class Signals:
    """Answers, messages and cancellations are rows that any replica may write. Each raises a count in the run's row."""

    def __init__(self) -> None:
        self.seen = 0
        self.unread = False
        # Set while the run has acted on all that it knows to be there.
        self.heeded = asyncio.Event()
        self.heeded.set()
        # Set whenever the run may have to read its signals, end or park.
        self.attention = asyncio.Event()

    def notify(self, count: int | None = None) -> None:
        if count is None or count > self.seen:
            self.unread = True
            self.heeded.clear()
            self.attention.set()


class HeldRun:
    def __init__(
        self,
        row: Record,
        spec: RunSpec,
        log: RunLog,
        signals: Signals,
        draining: asyncio.Event,
        rules: Mapping[int, waits.WaitRules],
        announce: Callable[[Connection, Record, pb.Wait], None],
    ) -> None:
        self.row, self.spec, self.log = row, spec, log
        self._signals, self._draining, self._rules, self._announce = signals, draining, rules, announce
        self.fold = Fold()
        self.branches = Branches(signals.attention.set)
        self.ending: pb.RunEnding | None = None
        self.calls_in_flight = 0
        self._awaited: dict[str, tuple[asyncio.Future[None], Fork | None]] = {}
        self._delayed: dict[asyncio.Event, tuple[pb.Delay, Fork | None]] = {}
        self._opened: set[str] = set()

    def apply(self, entry: LogEntry, step: Step | None) -> None:
        self.fold.apply(entry, step)
        self.ending = self.fold.ending or self.ending
        if entry.event.HasField("wait") and not self.ending:
            self.ending = self._rules[entry.event.wait.kind].ending(entry.event.wait)

    def record(self, entry: LogEntry, step: Step | None = None, rider: Rider | None = None) -> None:
        entry.event.agent = step.place.agent if step else self.row.agent
        if step:
            entry.event.step, entry.scope, entry.asked = step.place.key, step.place.scope, step.place.asked
        self.log.append(entry, rider)
        self.apply(entry, step)

    def end(self, state: pb.RunState.ValueType, reason: str, message: str) -> None:
        self.ending = self.ending or pb.RunEnding(state=state, error=Error(reason=reason, message=message))
        self._signals.attention.set()

    async def fail(self, reason: str, message: str) -> NoReturn:
        """Fails the whole run, in a way that no strategy can catch."""
        self.end(pb.RUN_STATE_FAILED, reason, message)
        await until_cancelled()

    async def open(self, place: Place) -> Step | None:
        """Takes a key for a step. Gives what the log already holds under it."""
        if place.key in self._opened:
            await self.fail("DUPLICATE_STEP", f"the strategy of {place.agent} used the step key {place.key!r} twice")
        self._opened.add(place.key)
        if (step := self.fold.steps.get(place.key)) and (was := step.place.asked) != place.asked:
            message = f"step {place.key!r} was recorded as {was!r}, but is now asked for {place.asked!r}"
            await self.fail("STEP_MISMATCH", message)
        return step

    def is_new(self, place: Place) -> bool:
        """Like `open`, for a step that may be asked for twice and is over as soon as it is recorded."""
        self._opened.add(place.key)
        return place.key not in self.fold.steps

    @property
    def replaying(self) -> bool:
        """The first agent's strategy has not yet come back to all the steps that it had finished."""
        ahead = (step for key, step in self.fold.steps.items() if key not in self._opened)
        # A key that starts with @ is Runyard's own, and no strategy comes back to it.
        return any(step.finished and not step.place.scope and step.place.key[0] != "@" for step in ahead)

    async def commit(self) -> None:
        """Returns once all that is recorded is durable, and every signal that came before that has been heeded."""
        await self.log.flush()
        await self._signals.heeded.wait()
        if self.ending:
            await until_cancelled()

    async def confirm(self) -> None:
        """Returns only if the database, as it is now, still gives the run to this owner."""
        self._signals.notify()
        await self.commit()

    @asynccontextmanager
    async def reaching_out(self) -> AsyncIterator[None]:
        """Wraps every call that leaves the process. Nothing goes out before all that led to it is durable."""
        if self._draining.is_set():
            await until_cancelled()
        self.calls_in_flight += 1
        try:
            await self.commit()
            yield
        finally:
            self.calls_in_flight -= 1
            if self._awaited or self._delayed or self._draining.is_set():
                self._signals.attention.set()

    def open_wait(self, step: Step, entry: LogEntry, premise: str | None = None, rider: Rider | None = None) -> None:
        """The entry's wait becomes a row in the commit that holds the entry, so what is shown is what is resumed.

        A `premise` names what the wait takes for granted, so that it can be found and withdrawn if that changes.
        """
        wait, rules = entry.event.wait, self._rules[entry.event.wait.kind]
        wait.id, wait.run_id, wait.agent = wait.id or new_id("wait"), self.row.id, step.place.agent
        wait.create_time.GetCurrentTime()
        entry.event.MergeFrom(rules.event(wait))
        too_late = self._reason_to_drop(wait, current_fork.get())

        def insert(connection: Connection) -> None:
            if not waits.insert(connection, self.row, wait, self.spec.actor, premise):
                return
            if rider:
                rider(connection)
            # An answer that came first came in time, however short the wait.
            wanted = rules.takes_early_answers and too_late in (None, pb.WAIT_END_EXPIRED)
            if wanted and waits.take_early_answer(connection, wait):
                return
            if too_late:
                waits.drop(connection, [wait.id], too_late)
            else:
                self._announce(connection, self.row, wait)

        self.record(entry, step, insert)
        if rules.takes_early_answers or too_late:
            self._signals.notify()

    async def closing_of(self, step: Step, wait_id: str) -> pb.Wait:
        """The wait, once it has closed. While every branch is in here, the run parks."""
        if not step.waits[wait_id].end:
            closed, _ = self._awaited[wait_id] = asyncio.Future(), current_fork.get()
            self._signals.attention.set()
            try:
                await closed
            finally:
                self._awaited.pop(wait_id, None)
        if (wait := step.waits[wait_id]).end == pb.WAIT_END_ABANDONED and not step.must_finish:
            raise Abandoned("ABANDONED", wait.note)
        return wait

    async def sit_out(self, trouble: RunyardError, step: Step | None = None) -> None:
        """Returns when it is time to try again. The run may park meanwhile, and then resumes at that time."""
        now = time.time()
        start = seconds_of(self.fold.delay.start_time) if self.fold.delay else now
        seconds, cause = time_to_retry(trouble, now - start), Error(reason=trouble.reason, message=trouble.message)
        delay = pb.Delay(cause=cause, start_time=timestamp(start), retry_time=timestamp(now + seconds))
        self.record(LogEntry(event=pb.RunEvent(run_delayed=delay)), step)
        self._delayed[doomed := asyncio.Event()] = delay, current_fork.get()
        self._signals.attention.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await doomed.wait()
        finally:
            self._delayed.pop(doomed, None)
        if in_doomed_branch():
            raise Abandoned("ABANDONED", "Another branch of the run failed while this one was delayed.")

    def end_doomed_delays(self) -> None:
        for doomed in [each for each, (_, fork) in self._delayed.items() if fork and fork.doomed]:
            del self._delayed[doomed]
            doomed.set()

    @property
    def next_delay(self) -> pb.Delay | None:
        """Of the branches that are delayed now, the first to go on."""
        delays = (delay for delay, _ in self._delayed.values())
        return min(delays, key=lambda delay: seconds_of(delay.retry_time), default=None)

    def record_closed(self, wait: pb.Wait) -> None:
        event = self._rules[wait.kind].event(wait)
        event.wait.CopyFrom(wait)
        self.record(LogEntry(event=event), self.fold.open_waits[wait.id])
        if not self.ending and (waiter := self._awaited.pop(wait.id, None)):
            waiter[0].set_result(None)

    @property
    def open_waits(self) -> list[pb.Wait]:
        return [step.waits[wait_id] for wait_id, step in self.fold.open_waits.items()]

    @property
    def next_deadline(self) -> float | None:
        return min(filter(None, map(waits.deadline_of, self.open_waits)), default=None)

    def waits_to_drop(self) -> dict[str, pb.WaitEnd.ValueType]:
        forks = {wait_id: fork for wait_id, (_, fork) in self._awaited.items()}
        return {wait.id: end for wait in self.open_waits if (end := self._reason_to_drop(wait, forks.get(wait.id)))}

    def _reason_to_drop(self, wait: pb.Wait, fork: Fork | None) -> pb.WaitEnd.ValueType | None:
        if (deadline := waits.deadline_of(wait)) and deadline <= time.time():
            return pb.WAIT_END_EXPIRED
        if not self._rules[wait.kind].gives_way(wait):
            return None
        return pb.WAIT_END_STEERED if self.fold.unheard else pb.WAIT_END_ABANDONED if fork and fork.doomed else None

    @property
    def idle(self) -> bool:
        """Every branch waits, or is delayed for long."""
        if len(self._awaited) + len(self._delayed) < self.branches.count or self.calls_in_flight:
            return False
        return not (delay := self.next_delay) or seconds_of(delay.retry_time) > time.time() + PARK_DELAY_SECONDS
