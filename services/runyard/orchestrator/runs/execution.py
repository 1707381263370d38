"""One claim on one run: resume it, run its strategy, and then park it or finish it."""

import asyncio
import logging
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, bindparam, select

from runyard.ext import RunFailed, Strategy
from runyard.ext.text import clean
from runyard.kit.messages import timestamp
from runyard.kit.node import Node
from runyard.kit.retry import patiently
from runyard.kit.sql import Record
from runyard.orchestrator.engine import leases
from runyard.orchestrator.engine.log import RunLog, read_spec
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.runs import approvals, conversation, webhooks
from runyard.orchestrator.runs.metrics import Metrics
from runyard.orchestrator.runs.summary import active_seconds, brief_columns, summarise
from runyard.orchestrator.runs.watching import Hub
from runyard.orchestrator.steps import asking, model, tool
from runyard.orchestrator.steps.scope import Scope
from runyard.orchestrator.steps.state import LiveRun
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import LogEntry, RunSpec

logger = logging.getLogger(__name__)

MAX_FRUITLESS_TAKEOVERS = 5
PROGRESS = {"model_finished", "tool_finished", "member_finished", "approval_requested", "approval_decided"}

_SIGNALS = select(runs.c.epoch, runs.c.signals, runs.c.cancelled_by).where(runs.c.id == bindparam("run"))
_NEXT_IN_CONVERSATION = (
    select(runs.c.id)
    .where(*(column == bindparam(column.name) for column in runs.c["tenant", "user_id", "conversation_id"]))
    .where(runs.c.ended_at.is_(None))
    .order_by(runs.c.turn)
    .limit(1)
)


class Execution:
    def __init__(
        self,
        node: Node,
        hub: Hub,
        strategies: Mapping[str, Strategy],
        metrics: Metrics,
        run: Record,
        spec: RunSpec | None,
    ) -> None:
        """`spec` is given for a run that was claimed as it was accepted, whose log is empty."""
        self._node, self._strategies, self._metrics, self.run = node, strategies, metrics, run
        self._attention = asyncio.Event()
        self._signals_seen, self._signalled = 0, run.signals > 0 or run.epoch > 1
        self._idle = self._leaving = self._performed = False
        self._ready_next: str | None = None
        self._feed = hub.open_feed(run.id, resumed=spec is None)
        self.task = node.lifecycle.spawn(self._execute(spec))
        self._log = RunLog(node.database, run, self._feed.stored, self.task.cancel)
        self.task.add_done_callback(lambda _: self._log.close())
        self.task.add_done_callback(lambda _: hub.close_feed(run.id, self._feed))

    def notify(self, signals: int | None = None) -> None:
        if signals != self._signals_seen:
            self._signalled = True
            self._attention.set()

    def leave(self) -> None:
        """Drops the calls in flight, so that the run can be handed over."""
        self._leaving = True
        self._attention.set()

    async def _execute(self, spec: RunSpec | None) -> str | None:
        if spec is None:
            spec = await patiently(lambda: read_spec(self._node.database, self.run.id))
        if self.run.epoch > 1:
            await self._log.load()
            self._feed.sequence = self._log.stored
        live = LiveRun(self._node, self.run, spec, self._log, self._feed, self._attention)
        with self._node.tracer.span("run", {"runyard.run.epoch": self.run.epoch}, parent=spec.traceparent):
            await self._begin(live)
            output = None if live.ending else await self._supervise(live)
            if output is not None or live.ending:
                await self._finish(live, output)
            elif self._idle:
                await self._park(live)
            else:
                await self._log.flush()
        return self._ready_next

    def _append(self, rider: Any = None, **event: Any) -> None:
        self._log.append(LogEntry(event=pb.RunEvent(agent=self.run.agent, **event)), rider)

    async def _begin(self, live: LiveRun) -> None:
        entries, spec = self._log.entries, live.spec
        interrupted = bool(entries) and not entries[-1].event.HasField("run_waiting")
        resumed = bool(entries) or self.run.orphaned
        if not entries:
            versions = {agent.name: agent.version for agent in spec.agents.values()}
            self._append(run_started=pb.RunStarted(agent_versions=versions, limits=spec.limits))
        if resumed:
            handed_over = interrupted and not self.run.orphaned
            self._append(run_resumed=pb.RunResumed(takeover=handed_over or self.run.orphaned, handed_over=handed_over))
            for step in live.steps("model"):
                model.close_lost_call(step)
            # Stored before anything can crash again, so that it counts.
            await self._log.flush()
        if self.run.orphaned:
            self._metrics.takeovers.add(1)
            logger.info("took over a run", extra={"run": self.run.id})
            if self._fruitless_takeovers() >= MAX_FRUITLESS_TAKEOVERS:
                message = f"the run was taken over {MAX_FRUITLESS_TAKEOVERS} times with no progress"
                live.end(pb.RUN_STATE_FAILED, "NO_PROGRESS", message)
        for decided in self._log.events("approval_decided"):
            asking.end_if_rejected(live, decided.approval)
        if self._signalled:
            await self._read_signals(live)

    def _fruitless_takeovers(self) -> int:
        takeovers = 0
        for entry in self._log.entries:
            if entry.event.WhichOneof("kind") in PROGRESS:
                takeovers = 0
            elif entry.event.run_resumed.takeover and not entry.event.run_resumed.handed_over:
                takeovers += 1
        return takeovers

    async def _read_signals(self, live: LiveRun, closing: bool = False) -> None:
        """Turns cancellations and decisions, which are rows that any replica may write, into events."""
        self._signalled = False
        database = self._node.database
        row = await patiently(lambda: database.fetch_one(_SIGNALS, {"run": self.run.id}))
        if row is None or row.epoch != self.run.epoch:
            raise asyncio.CancelledError
        self._signals_seen = row.signals
        if row.cancelled_by is not None:
            live.end(pb.RUN_STATE_CANCELLED, "CANCELLED", f"{row.cancelled_by} cancelled the run")
        if pending := asking.pending_requests(live):
            await self._log.flush()
            if closing or any((asking.expiry_of(card) or float("inf")) <= time.time() for _, card in pending.values()):
                await patiently(lambda: approvals.close_pending(database, self.run, only_expired=not closing))
            for approval in await patiently(lambda: approvals.decided(database, list(pending))):
                asking.record_decision(live, pending[approval.id][0], approval)

    async def _supervise(self, live: LiveRun) -> str | None:
        """The strategy's output, or None if the run must end otherwise, wait for people or go to another replica."""
        spec, self._performed = live.spec, True
        limit = spec.limits.timeout.ToMicroseconds() / 1e6
        timer = asyncio.get_running_loop().call_later(
            limit - active_seconds(self._log.entries),
            live.end,
            *(pb.RUN_STATE_FAILED, "TIME_LIMIT", f"the run used up its {limit:g} seconds (timeout)"),
        )
        strategy = asyncio.create_task(
            Scope(live, self._strategies, spec.agents[spec.root], spec.request.input).perform()
        )
        strategy.add_done_callback(lambda _: self._attention.set())
        try:
            while not (live.ending or strategy.done() or self._leaving):
                if self._signalled:
                    await self._read_signals(live)
                elif live.idle or (self._node.lifecycle.draining.is_set() and not live.calls_in_flight):
                    self._idle = live.idle
                    return None
                else:
                    self._attention.clear()
                    await self._attention.wait()
            return strategy.result() if strategy.done() and not live.ending else None
        except RunFailed as failure:
            live.end(pb.RUN_STATE_FAILED, clean(failure.reason), clean(failure.message))
            return None
        finally:
            timer.cancel()
            if strategy.cancel():
                await asyncio.wait([strategy])

    def _summary(self, live: LiveRun, state: pb.RunState.ValueType) -> pb.Run:
        run = summarise(pb.Run.FromString(self.run.brief), self._log.entries)
        run.state, run.input = state, live.spec.request.input
        return run

    async def _park(self, live: LiveRun) -> None:
        cards = [card for _, card in asking.pending_requests(live).values()]
        expiry = min(filter(None, map(asking.expiry_of, cards)), default=None)
        columns = brief_columns(self._summary(live, pb.RUN_STATE_WAITING))

        def park(connection: Connection) -> None:
            if leases.park(connection, self.run, self._signals_seen, expiry, **columns):
                self._ready_next = self.run.id

        self._append(park, run_waiting=pb.RunWaiting(approval_ids=[card.id for card in cards]))
        await self._log.flush()

    async def _wind_down(self, live: LiveRun, ending: pb.RunEnding) -> None:
        """Closes every open step. The ending is stored first, so that no later owner carries the run on."""
        if not any(True for _ in self._log.events("run_ending")):
            self._append(run_ending=ending)
        await self._log.flush()
        await self._read_signals(live, closing=True)
        await asyncio.gather(*(tool.close_open_call(live, step) for step in live.steps("tool")))

    async def _finish(self, live: LiveRun, output: str | None) -> None:
        node, row, ending = self._node, self.run, live.ending
        if ending:
            await self._wind_down(live, ending)
        await self._log.flush()
        run = self._summary(live, ending.state if ending else pb.RUN_STATE_SUCCEEDED)
        ended = time.time()
        run.MergeFrom(pb.Run(output=output or "", error=ending.error if ending else None, end_time=timestamp(ended)))
        if ending and run.unknown_outcomes:
            run.error.message += f". Calls that may or may not have taken effect: {run.unknown_outcomes}"
        # A run that was cancelled in the queue never had its turn.
        took_turn = self._performed or self._log.steps or run.state != pb.RUN_STATE_CANCELLED
        keep_turn = await conversation.append_turn(node, row, live.spec, self._log.entries, run) if took_turn else None
        columns = brief_columns(run) | {
            "state": run.state,
            "ended_at": ended,
            "end_day": datetime.fromtimestamp(ended, UTC).date().isoformat(),
            "active_seconds": run.active_time.ToMicroseconds() / 1e6,
            "cost_usd": run.usage.cost_usd,
        }

        def retire(connection: Connection) -> None:
            leases.retire(connection, row, **columns)
            if keep_turn:
                keep_turn(connection)
            webhooks.announce(connection, node.settings, row, "run.finished", run)
            names = {"tenant": row.tenant, "user_id": row.user_id, "conversation_id": row.conversation_id}
            self._ready_next = connection.scalar(_NEXT_IN_CONVERSATION, names)

        self._append(retire, run_finished=pb.RunFinished(run=run))
        await self._log.flush()
        self._metrics.finished(run)
        logger.info("run finished", extra={"run": row.id, "agent": row.agent, "state": pb.RunState.Name(run.state)})
