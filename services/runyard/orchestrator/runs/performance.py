"""The program that the engine runs: an agent's strategy, and at its end the run's turn, totals and webhook."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from runyard.ext import Strategy
from runyard.ext.citations import place_of
from runyard.ext.turns import tools_say, user_says
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings.core import Limits
from runyard.kit.sql import Record
from runyard.orchestrator.engine.execution import Engine, Execution
from runyard.orchestrator.engine.fold import Place, Step
from runyard.orchestrator.engine.held import HeldRun
from runyard.orchestrator.engine.log import Rider
from runyard.orchestrator.runs.metrics import Metrics
from runyard.orchestrator.runs.statistics import count_run
from runyard.orchestrator.runs.watching import Feed, Hub
from runyard.orchestrator.runs.webhooks import Announcer
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.scope import STEP_KINDS, Scope
from runyard.orchestrator.steps.totals import Said
from runyard.orchestrator.steps.turns import append_turn
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import RunSpec
from runyard.v1.memory_pb2 import AppendTurnRequest, Turn
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Message, Part

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Performer:
    engine: Engine
    peers: Peers
    limits: Limits
    strategies: Mapping[str, Strategy]
    hub: Hub
    announcer: Announcer
    metrics: Metrics

    def begin(self, row: Record, spec: RunSpec | None) -> Execution:
        feed = self.hub.open_feed(row.id, resumed=spec is None)
        execution = Execution(self.engine, row, spec, feed, lambda run: _Performance(self, run, feed))
        execution.task.add_done_callback(lambda _: self.hub.close_feed(row.id, feed))
        self.metrics.takeovers.add(int(row.orphaned))
        return execution


class _Performance:
    def __init__(self, performer: Performer, run: HeldRun, feed: Feed) -> None:
        self._performer, self._run, self._spec = performer, run, run.spec
        self._means = Means(run, performer.engine.database, performer.peers, performer.limits, feed)
        self._agent, self._performed = run.spec.agents[run.spec.root], False

    def step_at(self, place: Place) -> Step:
        return STEP_KINDS[place.asked.partition(" ")[0]](self._means, place)

    async def perform(self) -> str:
        performer, self._performed = self._performer, True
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
        keep_turn = await append_turn(means.database, means.peers, row, self._turn(run)) if took_turn else None
        performer.metrics.finished(run)
        log.info("run finished", extra={"run": row.id, "agent": row.agent, "state": pb.RunState.Name(run.state)})

        def with_the_end(connection: Connection) -> None:
            if keep_turn:
                keep_turn(connection)
            count_run(connection, row.tenant, row.user_id, run)
            performer.announcer.finished(connection, row, run)

        return with_the_end

    def _turn(self, run: pb.Run) -> AppendTurnRequest:
        options = self._means.options
        turn = Turn(run_id=run.id, usage=run.usage, duration=run.active_time, activity=run.activity)
        turn.messages.extend(self._transcript(run.output))
        turn.sources.extend(map(place_of, run.citations))
        shown = {part.tool_result.call_id for message in turn.messages for part in message.parts}
        turn.writes.extend(self._means.totals.writes.values())
        for write in turn.writes:
            write.tool_call_id = write.tool_call_id if write.tool_call_id in shown else ""
        remember = self._agent.context.use_memory and run.state == pb.RUN_STATE_SUCCEEDED
        return AppendTurnRequest(
            conversation_id=run.conversation_id,
            turn=turn,
            remember=remember and not (options.hold_writes or run.replay_of),
            redact_pii=options.redact_pii,
        )

    def _transcript(self, output: str) -> list[Message]:
        """The input, then what the first agent said, called and was told. Members and asides work behind the scenes."""
        request, fold, last_said = self._spec.request, self._run.fold, ""
        opening = [Part(attachment=attachment) for attachment in request.attachments]
        messages = [Message(speaker=SPEAKER_USER, parts=opening + [Part(text=request.input)] * bool(request.input))]
        for said in self._means.totals.exchange:
            messages += self._kept(said)
            if said.message.speaker == SPEAKER_ASSISTANT:
                last_said = "".join(part.text for part in said.message.parts)
        if output and output != last_said:
            messages.append(Message(speaker=SPEAKER_ASSISTANT, parts=[Part(text=output)]))
        return messages + [user_says(fold.messages[each].input) for each in fold.unheard]

    def _kept(self, said: Said) -> list[Message]:
        parts = list(said.message.parts)
        calls = [part.tool_call for part in parts if part.HasField("tool_call")]
        kept = [call for call in calls if call.id in said.results or call.tool in self._agent.tools]
        if len(kept) < len(calls):
            # The strategy answered the others itself. Thinking is valid only beside all that it led to.
            parts = [part for part in parts if part.text] + [Part(tool_call=call) for call in kept]
        results = tools_say(said.results[call.id] for call in kept if call.id in said.results)
        return [message for message in (Message(speaker=said.message.speaker, parts=parts), results) if message.parts]
