"""One claim on one run: resume it, let its program work, and then park it, hand it over or finish it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from sqlalchemy import Connection

from runyard.ext import RunFailed
from runyard.ext.text import clean
from runyard.kit.messages import seconds_of, timestamp
from runyard.kit.node import Lifecycle
from runyard.kit.retry import patiently
from runyard.kit.sql import Database, Record
from runyard.kit.telemetry import Tracer
from runyard.orchestrator.engine import leases, waits
from runyard.orchestrator.engine.fold import Place, Step
from runyard.orchestrator.engine.held import HeldRun, Signals
from runyard.orchestrator.engine.log import Rider, RunLog, read_spec
from runyard.orchestrator.engine.stalls import Stalls
from runyard.orchestrator.engine.tables import brief_columns
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import LogEntry, RunSpec

logger = logging.getLogger(__name__)

MAX_FRUITLESS_TAKEOVERS = 5


class Program(Protocol):
    """What a run's steps mean, for one claim."""

    def step_at(self, place: Place) -> Step:
        """An empty step of the kind that was asked for."""

    async def perform(self) -> str:
        """Gives the run's output, or raises RunFailed. It is called anew at each resume."""

    def describe(self, run: pb.Run) -> None:
        """Adds what the steps have come to, such as their usage."""

    async def conclude(self, run: pb.Run) -> Rider:
        """Passes on the result of a run whose steps are all closed. Gives what must commit with its end."""


class Audience(Protocol):
    sequence: int

    def stored(self, events: Sequence[pb.RunEvent]) -> None: ...


@dataclass(frozen=True)
class Engine:
    """What all of a replica's claims share."""

    database: Database
    leases: leases.Leases
    lifecycle: Lifecycle
    tracer: Tracer
    rules: Mapping[int, waits.WaitRules]
    announce: Callable[[Connection, Record, pb.Wait], None]


class Execution:
    def __init__(
        self,
        engine: Engine,
        row: Record,
        spec: RunSpec | None,
        audience: Audience,
        program_for: Callable[[HeldRun], Program],
    ) -> None:
        """`spec` is given for a run that was claimed as it was accepted, whose log is empty."""
        self._engine, self._database, self.row, self._audience = engine, engine.database, row, audience
        self._signals, self._stalls = Signals(), Stalls(engine.leases.seconds)
        self._leaving = False
        self._ready_next: str | None = None
        self.task = engine.lifecycle.spawn(self._execute(spec, program_for))
        self._log = RunLog(engine.database, row, self._stalls, self._stored, self.task.cancel)
        self.task.add_done_callback(lambda _: self._log.close())

    def notify(self, signals: int | None = None) -> None:
        self._signals.notify(signals)

    def renewed(self) -> None:
        if not self._log.failing:
            self._stalls.written()

    def _stored(self, events: Sequence[pb.RunEvent], signals: int) -> None:
        self._audience.stored(events)
        self.notify(signals)

    def leave(self) -> None:
        """Drops the calls in flight, so that the run can be handed over."""
        self._leaving = True
        self._signals.attention.set()

    async def _execute(self, spec: RunSpec | None, program_for: Callable[[HeldRun], Program]) -> str | None:
        engine, row = self._engine, self.row
        spec = spec or await patiently(lambda: read_spec(self._database, row))
        run = HeldRun(row, spec, self._log, self._signals, engine.lifecycle.draining, engine.rules, engine.announce)
        program = program_for(run)
        try:
            for entry in await self._log.load() if row.epoch > 1 else ():
                key = entry.event.step
                run.apply(entry, (run.fold.steps.get(key) or program.step_at(Place.of(entry))) if key else None)
            self._audience.sequence = self._log.stored
            with engine.tracer.span("run", {"runyard.run.epoch": row.epoch}, parent=spec.traceparent):
                await self._begin(run)
                output = None if run.ending else await self._supervise(run, program)
                if output is not None or run.ending:
                    await self._finish(run, program, output or "")
                await self._log.flush()
        finally:
            # Steps point back at the run. Left to the collector, their protobuf memory would stay for long.
            run.fold.steps.clear()
            run.fold.open_waits.clear()
        return self._ready_next

    async def _begin(self, run: HeldRun) -> None:
        row, spec, began = self.row, run.spec, bool(self._log.entries)
        handed_over = began and not (run.fold.parked or run.fold.delayed or row.orphaned)
        if not began:
            versions = {agent.name: agent.version for agent in spec.agents.values()}
            started = pb.RunStarted(agent_versions=versions, limits=spec.limits)
            run.record(LogEntry(event=pb.RunEvent(run_started=started)))
        if began or row.orphaned:
            # To its log, a delayed run that comes back on time has never left.
            if row.orphaned or not (run.fold.delayed and run.fold.delay_lasts()):
                resumed = pb.RunResumed(takeover=handed_over or row.orphaned, handed_over=handed_over)
                run.record(LogEntry(event=pb.RunEvent(run_resumed=resumed)))
            for step in run.fold.unfinished_steps():
                step.taken_over()
            # Stored before anything can crash again, so that it counts.
            await self._log.flush()
        if row.orphaned:
            logger.info("took over a run", extra={"run": row.id})
            if run.fold.fruitless_takeovers >= MAX_FRUITLESS_TAKEOVERS:
                message = f"the run was taken over {MAX_FRUITLESS_TAKEOVERS} times with no progress"
                run.end(pb.RUN_STATE_FAILED, "NO_PROGRESS", message)
        if row.signals or run.fold.open_waits:
            await self._heed(run)

    async def _heed(self, run: HeldRun, *, last_time: bool = False) -> None:
        """Turns a cancellation, messages and answers into entries, and closes the waits that should go on no longer."""
        database, signals = self._database, self._signals
        signals.unread = False
        row = await patiently(lambda: self._engine.leases.signals_of(self.row))
        if row is None:
            raise asyncio.CancelledError
        signals.seen = row.signals
        if row.cancelled_by is not None:
            run.end(pb.RUN_STATE_CANCELLED, "CANCELLED", f"{row.cancelled_by} cancelled the run")
        for message in await patiently(lambda: waits.read_steering(database, self.row)) if row.messages else ():
            if message.id not in run.fold.messages:
                run.record(LogEntry(event=pb.RunEvent(run_steered=message)))
        if ids := list(run.fold.open_waits):
            await self._log.flush()
            ends = dict.fromkeys(ids, pb.WAIT_END_RUN_ENDED) if last_time else run.waits_to_drop()

            def drop(connection: Connection) -> None:
                waits.lock_run(connection, self.row.id)
                for wait_id, end in ends.items():
                    waits.drop(connection, [wait_id], end)

            if ends:
                await patiently(lambda: database.transact(drop))
            for wait in await patiently(lambda: waits.read_closed(database, ids)):
                run.record_closed(wait)
        if not signals.unread:
            signals.heeded.set()

    def _seconds_left(self, run: HeldRun) -> float:
        used = run.fold.active_seconds + time.time() - run.fold.last_time - self._stalls.seconds
        return run.spec.limits.timeout.ToMicroseconds() / 1e6 - used

    async def _supervise(self, run: HeldRun, program: Program) -> str | None:
        """The program's output, or None if the run must end otherwise, has parked or goes to another replica."""
        signals, draining, parks = self._signals, self._engine.lifecycle.draining, False
        delay = None
        work = asyncio.create_task(program.perform())
        work.add_done_callback(lambda _: signals.attention.set())
        try:
            while not (run.ending or work.done() or self._leaving):
                run.end_doomed_delays()
                if signals.unread or run.waits_to_drop():
                    await self._heed(run)
                elif (parks := run.idle) or (draining.is_set() and not run.calls_in_flight):
                    delay = run.next_delay
                    break
                elif (left := self._seconds_left(run)) <= 0:
                    await self._run_out_of_time(run)
                else:
                    signals.attention.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(left, (run.next_deadline or math.inf) - time.time())):
                            await signals.attention.wait()
            if work.done() and not run.ending:
                return work.result()
        except RunFailed as failure:
            run.end(pb.RUN_STATE_FAILED, clean(failure.reason), clean(failure.message))
        finally:
            if work.cancel():
                await asyncio.wait([work])
        if parks:
            await self._park(run, program, delay)
        return None

    async def _run_out_of_time(self, run: HeldRun) -> None:
        """A write comes first: if the database is down or full, the time that has passed was not the run's."""
        await self._log.flush()
        await patiently(self._engine.leases.renew)
        self.renewed()
        if self._seconds_left(run) <= 0:
            limit = run.spec.limits.timeout.ToMicroseconds() / 1e6
            message = f"the run used up its {limit:g} seconds (timeout)"
            if delay := run.next_delay or run.fold.delay:
                message += f", held up by {delay.cause.reason}: {delay.cause.message}"
            run.end(pb.RUN_STATE_FAILED, "TIME_LIMIT", message)

    def _summary(self, run: HeldRun, program: Program, state: pb.RunState.ValueType) -> pb.Run:
        summary = pb.Run.FromString(self.row.brief)
        summary.state, summary.input, summary.takeovers = state, run.spec.request.input, run.fold.takeovers
        summary.active_time.FromMicroseconds(max(0, round((run.fold.active_seconds - self._stalls.seconds) * 1e6)))
        summary.ClearField("delay")
        program.describe(summary)
        return summary

    async def _park(self, run: HeldRun, program: Program, delay: pb.Delay | None) -> None:
        """A delayed run needs nobody and its clock goes on, so it is queued rather than waiting."""
        state, wakes_at = pb.RUN_STATE_QUEUED if delay else pb.RUN_STATE_WAITING, run.next_deadline
        if delay:
            wakes_at = min(wakes_at or math.inf, seconds_of(delay.retry_time), time.time() + self._seconds_left(run))
            if not run.fold.delayed:
                run.record(LogEntry(event=pb.RunEvent(run_delayed=delay)))
        summary = self._summary(run, program, state)
        summary.MergeFrom(pb.Run(delay=delay))
        columns = brief_columns(summary)

        def park(connection: Connection) -> None:
            if leases.park(connection, self.row, self._signals.seen, wakes_at, state, **columns):
                self._ready_next = self.row.id

        if delay:
            await self._log.flush_and(park)
            return
        with_cards = [wait.id for wait in run.open_waits if wait.HasField("approval")]
        waiting = pb.RunWaiting(wait_ids=run.fold.open_waits, approval_ids=with_cards)
        run.record(LogEntry(event=pb.RunEvent(run_waiting=waiting)), rider=park)

    async def _finish(self, run: HeldRun, program: Program, output: str) -> None:
        ending = run.ending
        if ending and not run.fold.ending:
            # Stored before any step is closed, so that no later owner carries the run on.
            run.record(LogEntry(event=pb.RunEvent(run_ending=ending)))
        signals = await self._log.flush_and(lambda connection: leases.conclude(connection, self.row))
        if signals != self._signals.seen or run.fold.open_waits:
            await self._heed(run, last_time=True)
        if unfinished := run.fold.unfinished_steps():
            await asyncio.gather(*(step.close() for step in unfinished))
        await self._log.flush()
        summary, ended = self._summary(run, program, ending.state if ending else pb.RUN_STATE_SUCCEEDED), time.time()
        summary.MergeFrom(pb.Run(output=output, error=ending.error if ending else None, end_time=timestamp(ended)))
        rider, columns = await program.conclude(summary), brief_columns(summary)

        def retire(connection: Connection) -> None:
            if leases.retire(connection, self.row, state=summary.state, ended_at=ended, **columns):
                rider(connection)
            self._ready_next = leases.next_in_conversation(connection, self.row)

        run.record(LogEntry(event=pb.RunEvent(run_finished=pb.RunFinished(run=summary))), rider=retire)
