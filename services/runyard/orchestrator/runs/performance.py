"""The program that the engine runs: an agent's strategy, and at its end the run's turn and webhook."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from runyard.ext import Strategy
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings.core import Limits
from runyard.kit.sharing import working_for
from runyard.kit.sql import Record
from runyard.orchestrator.engine.execution import Engine, Execution
from runyard.orchestrator.engine.fold import Place, Step
from runyard.orchestrator.engine.held import HeldRun
from runyard.orchestrator.engine.log import Rider
from runyard.orchestrator.runs.metrics import Metrics
from runyard.orchestrator.runs.turn import turn_request
from runyard.orchestrator.runs.watching import Feed, Hub
from runyard.orchestrator.runs.webhooks import Announcer
from runyard.orchestrator.steps.base import Means, ModelsBehind
from runyard.orchestrator.steps.scope import STEP_KINDS, Scope
from runyard.orchestrator.steps.tokens import RunTokens
from runyard.orchestrator.steps.turns import append_turn
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Performer:
    engine: Engine
    peers: Peers
    limits: Limits
    models: ModelsBehind
    strategies: Mapping[str, Strategy]
    hub: Hub
    announcer: Announcer
    metrics: Metrics
    tokens: RunTokens

    def begin(self, row: Record, spec: RunSpec | None) -> Execution:
        feed = self.hub.open_feed(row.id, resumed=spec is None)
        execution = Execution(self.engine, row, spec, feed, lambda run: _Performance(self, run, feed))
        execution.task.add_done_callback(lambda _: self.hub.close_feed(row.id, feed))
        if row.orphaned:
            self.metrics.takeovers.add(1)
        return execution


class _Performance:
    def __init__(self, performer: Performer, run: HeldRun, feed: Feed) -> None:
        self._performer, self._run, self._spec = performer, run, run.spec
        self._means = Means(
            run, performer.engine.database, performer.peers, performer.limits, performer.models, feed, performer.tokens
        )
        self._agent, self._performed = run.spec.agents[run.spec.root], False

    def step_at(self, place: Place) -> Step:
        return STEP_KINDS[place.asked.partition(" ")[0]](self._means, place)

    async def perform(self) -> str:
        performer, self._performed = self._performer, True
        working_for.set((self._run.row.tenant, self._run.row.user_id))
        tracer, input = performer.engine.tracer, self._spec.request.input
        return await Scope(self._means, performer.strategies, tracer, self._agent, input).perform()

    def describe(self, run: pb.Run) -> None:
        self._means.totals.describe(run)

    async def conclude(self, run: pb.Run) -> Rider:
        performer, means, row, fold = self._performer, self._means, self._run.row, self._run.fold
        if run.HasField("error") and run.unknown_outcomes:
            run.error.message += f". Calls that may or may not have taken effect: {run.unknown_outcomes}"
        # A run that was cancelled in the queue never had its turn.
        took_turn = self._performed or fold.steps or fold.messages or run.state != pb.RUN_STATE_CANCELLED
        keep_turn = None
        if took_turn and not means.caller.apart:
            keep_turn = await append_turn(means.database, means.peers, row, turn_request(means, run))
        performer.metrics.finished(run)
        log.info("run finished", extra={"run": row.id, "agent": row.agent, "state": pb.RunState.Name(run.state)})

        def with_the_end(connection: Connection) -> None:
            if keep_turn:
                keep_turn(connection)
            performer.tokens.forget(connection, row.id)
            performer.announcer.finished(connection, row, run)

        return with_the_end
