"""A tool call. Each turn of its loop reads where the log has left it, and records one entry more:

(nothing yet)       -> a card, if a person must decide | an attempt | a wait, for a tool that is one | the outcome
a card, decided     -> an attempt | a new card, if what it showed has changed | the outcome
an attempt          -> the outcome | a card, if the outcome is unknown | a wait, if the call lacks something
another wait, ended -> the next attempt | the outcome
"""

from collections.abc import Mapping

from runyard.ext.loop import NEW_MESSAGE
from runyard.ext.text import suggest
from runyard.kit.errors import InvalidArgument
from runyard.kit.sql import Record
from runyard.orchestrator.engine.branches import in_doomed_branch
from runyard.orchestrator.steps import doubts, replay, twins
from runyard.orchestrator.steps.attempts import RESTORED, Attempts
from runyard.orchestrator.steps.call import RecordedCall, not_run, unknown
from runyard.orchestrator.steps.placeholders import SURE_PLACEHOLDER, restored
from runyard.orchestrator.steps.policy import needs_approval
from runyard.orchestrator.steps.waits import KINDS, approval, question
from runyard.v1 import message_pb2 as common
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import ToolDefinition
from runyard.v1.router_pb2 import ListModelsRequest
from runyard.v1.tool_pb2 import CallToolResponse, NeedMet, PrepareCallRequest, PrepareCallResponse

MAX_NEEDS = 20
STEERED = f"The call did not run, because {NEW_MESSAGE} first."
DOOMED = "The call did not run, because another branch of the run failed first."
EARLIER_CALL = "The same call went out earlier in this conversation, and nobody knows whether it took effect."
RERUN_RISK = (
    "If you run it again, it goes out under the same idempotency key. The first attempt may have landed, or may still "
    "land, so only a receiver that honours that key will not do it twice."
)
HAND_OUT_RISK = "If you run it again, the caller is handed a new call, and may do it twice."


class ToolStep(RecordedCall):
    async def make(
        self, offered: Mapping[str, ToolDefinition], agent: Agent, reason: str, asking: twins.Asking | None
    ) -> None:
        """`reason` is shown to whoever must approve. A call that no model asked for has no `asking`."""
        try:
            while not self.finished:
                if tool := offered.get(name := self.call.tool):
                    await _Move(self, tool, agent, reason, asking).take()
                else:
                    self.finish(not_run(f"this agent has no tool {name!r}{suggest(name, offered)}"))
        finally:
            self.given_up = not self.finished
            self.means.run.branches.release(self.place.key)

    async def prepare(self, tool: ToolDefinition) -> PrepareCallResponse:
        """The arguments as they would go out now, and where to. Nothing is sent."""
        means, arguments = self.means, self.arguments or self.call.arguments_json
        if means.options.redact_pii and not self.arguments:
            arguments = await restored(means, arguments)
            if stray := SURE_PLACEHOLDER.search(arguments):
                error = f"The call did not run: {stray[0]} stands for personal data that this run does not have."
                return PrepareCallResponse(error=error)
        if tool.waits:
            return KINDS[tool.waits].prepare(tool, arguments, means.limits)
        if tool.approval == common.APPROVER_NONE and tool.effect == common.EFFECT_READ:
            return PrepareCallResponse(arguments_json=arguments)
        request = PrepareCallRequest(tool=tool.name, arguments_json=arguments, vars=means.spec.request.vars)
        prepared = await means.call(means.peers.tool.PrepareCall, request)
        if tool.credential and not (prepared.error or prepared.address):
            # Its server is locked, as after a restart. What was known stands, and is checked as the call goes out.
            prepared.address = self.cards[-1].address if self.cards else tool.address
            prepared.arguments_json = self.arguments or prepared.arguments_json
        return prepared

    async def close(self) -> None:
        """Drops a read or a call that never started, and records how a write ended."""
        if self.must_finish:
            self.finish(await Attempts(self).settle_at_the_end())
        elif (wait := self.waits.get(self.wait_id)) and not (self.started or wait.HasField("approval")):
            self.finish(KINDS[wait.kind].outcome(wait))
        else:
            self.finish(not_run("The run ended before this call could run or finish."))


class _Move:
    """Takes a call from where the log has left it to its next entry."""

    def __init__(
        self, step: ToolStep, tool: ToolDefinition, agent: Agent, reason: str, asking: twins.Asking | None
    ) -> None:
        self._step, self._tool, self._agent, self._reason, self._asking = step, tool, agent, reason, asking
        self._means, self._run = step.means, step.means.run

    async def take(self) -> None:
        step = self._step
        if step.wait_id:
            wait = await self._run.closing_of(step, step.wait_id)
            if wait.HasField("approval"):
                await self._after_card(wait)
            elif step.met.HasField("need"):
                await self._after_need(wait)
            else:
                step.finish(KINDS[wait.kind].outcome(wait))
        elif step.started:
            await self._after_start()
        elif recorded := replay.recorded_result(self._means, step.call):
            step.finish(recorded)
        else:
            await self._clear(approved=None)

    async def _clear(self, approved: pb.Approval | None) -> None:
        """Starts an attempt if nobody need decide, or if `approved` covers just what would go out. Otherwise asks."""
        step, tool, means = self._step, self._tool, self._means
        prepared = await step.prepare(tool)
        arguments, is_write = prepared.arguments_json, tool.effect != common.EFFECT_READ
        doubt = await self._earlier_doubt(arguments) if is_write and not prepared.error else None
        # Nothing is awaited between this look and this call's own entry, so of two identical calls one sees the other.
        asking = self._asking if is_write and not (prepared.error or step.cards) else None
        if asking and (first := twins.first_of(step, arguments, asking)):
            return await self._follow(first)
        if prepared.error or (self._run.fold.unheard and not step.in_doubt):
            return step.finish(not_run(prepared.error or STEERED))
        if approved and in_doomed_branch() and not step.in_doubt:
            return step.finish(not_run(DOOMED))
        must_ask = bool(step.cards) or needs_approval(means, tool, arguments)
        if means.options.hold_writes and (must_ask or is_write):
            return step.finish(replay.held_back(step.call))
        if doubt:
            return self._ask(prepared, self._with_risk(EARLIER_CALL), doubt.call_id, doubt.attempt + 1)
        # No ledger knows of a caller's tool, so nothing can be looked up before it goes out.
        if tool.waits and is_write and self._run.row.restored_at and not step.cards:
            return self._ask(prepared, self._with_risk(RESTORED))
        if must_ask and not (approved and approval.covers(approved, prepared)):
            return self._ask(prepared, step.cards[-1].detail if step.in_doubt else None)
        return self._wait_as_tool(arguments) if tool.waits else self._start(arguments, prepared.address)

    async def _earlier_doubt(self, arguments: str) -> Record | None:
        """What the conversation knows of the same write, if its outcome was unknown and nobody has settled it."""
        means, row = self._means, self._run.row
        if self._step.in_doubt or not (row.turn > 1 or means.totals.has_doubted):
            return None
        return await doubts.find(means.database, row, self._tool.name, arguments)

    async def _follow(self, first: RecordedCall) -> None:
        """Waits for the identical call to end, and takes its result. If that is given up unsent, this one goes on."""
        if not (first.finished or first.given_up):
            await self._run.branches.stand_by(first.place.key)
        if first.finished or first.must_finish:
            self._step.finish(twins.outcome_of(first), twin_of=first.place.key)

    def _start(self, arguments: str, address: str, met: NeedMet | None = None) -> None:
        step = self._step
        started = pb.ToolStarted(tool=self._tool.name, arguments_json=arguments, address=address, call_id=step.key)
        started.attempt, started.effect = step.next_attempt, self._tool.effect
        entry = step.entry(pb.RunEvent(tool_started=started))
        if met:
            entry.met.CopyFrom(met)
        step.record(entry)

    def _with_risk(self, seen: str) -> str:
        return f"{seen.strip()}\n\n{HAND_OUT_RISK if self._tool.waits else RERUN_RISK}"

    def _ask(self, prepared: PrepareCallResponse, doubt: str | None, key: str = "", next_attempt: int = 0) -> None:
        """`doubt` is what the card says of an attempt of unknown outcome."""
        step, tool, run = self._step, self._tool, self._run
        card = pb.Approval(tool=tool.name, arguments_json=prepared.arguments_json, address=prepared.address)
        card.reason, card.idempotency_key = self._reason, key or step.key
        card.approver, premise, rider = max(tool.approval, common.APPROVER_OWNER), None, None
        card.steered_by.extend({message.user: None for message in run.fold.messages.values()})
        if doubt is None:
            card.kind, card.input_schema_json = pb.APPROVAL_KIND_BEFORE_CALL, tool.input_schema_json
            card.detail = RESTORED if run.row.restored_at else ""
            replay.tell_of_first_run(self._means, card)
            premise = approval.Premise(tool.name, prepared.address, self._models).text
        else:
            card.kind, card.detail = pb.APPROVAL_KIND_UNKNOWN_OUTCOME, doubt
            rider = step.doubt() if step.started and not key else None
        entry = step.entry(pb.RunEvent(wait=approval.wait_for(card, run.row, step.place.agent, self._means.limits)))
        entry.event.wait.tool_call_id, entry.next_attempt = step.call.id, next_attempt
        run.open_wait(step, entry, premise, rider)

    @property
    def _models(self) -> list[str]:
        """Those that must be there to hear the result: this agent's, and the first agent's."""
        spec = self._means.spec
        return sorted({*self._agent.model, *spec.agents[spec.root].model})

    async def _after_card(self, wait: pb.Wait) -> None:
        step, card, means = self._step, wait.approval, self._means
        if card.decision == pb.DECISION_APPROVE or wait.end == pb.WAIT_END_WITHDRAWN:
            try:
                if self._models:
                    await means.call(means.peers.router.ListModels, ListModelsRequest(models=self._models))
            except InvalidArgument as error:
                await self._run.fail(error.reason, error.message)
            await self._clear(card if card.decision == pb.DECISION_APPROVE else None)
        elif card.decision == pb.DECISION_ALREADY_DONE:
            step.finish(pb.ToolFinished(result=card.note or "A person confirmed that this was done."))
        elif card.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME:
            step.finish(unknown(f"A person chose not to run it again. {card.note}"))
        elif wait.end == pb.WAIT_END_STEERED:
            step.finish(not_run(STEERED))
        else:
            step.finish(not_run(f"The call was skipped and did not run. {card.note}"))

    async def _after_start(self) -> None:
        step, attempts = self._step, Attempts(self._step)
        assert step.started
        await self._run.commit()
        if self._run.fold.unheard and not step.in_doubt:
            response = await attempts.look_up(STEERED)
        else:
            response = await attempts.send(self._tool, self._agent)
        if response.HasField("need") and step.next_attempt - len(step.cards) <= MAX_NEEDS:
            self._wait_for_need(response)
        elif response.outcome_unknown:
            sent = PrepareCallResponse(arguments_json=step.arguments, address=step.started.address)
            self._ask(sent, self._with_risk(response.result))
        else:
            step.finish(attempts.outcome_of(response))

    def _wait_for_need(self, response: CallToolResponse) -> None:
        step, need = self._step, response.need
        assert step.started
        if need.kind == common.WAIT_KIND_QUESTION and question.TOOL.name not in self._agent.tools:
            return self._start(step.arguments, step.started.address, NeedMet(need=need))
        if self._means.options.hold_writes:
            return step.finish(replay.held_back(step.call))
        wait = pb.Wait(kind=need.kind, name=need.name, prompt=need.prompt, schema_json=need.schema_json, url=need.url)
        entry = step.entry(pb.RunEvent(wait=KINDS[need.kind].with_deadline(wait, self._means.limits)))
        entry.event.wait.tool_call_id = step.call.id
        entry.met.need.CopyFrom(need)
        return self._run.open_wait(step, entry)

    async def _after_need(self, wait: pb.Wait) -> None:
        step, answered = self._step, wait.end == pb.WAIT_END_ANSWERED and not wait.is_error
        assert step.started
        # A server whose question is declined still has the last word on its call.
        declined = wait.kind == common.WAIT_KIND_QUESTION and wait.end != pb.WAIT_END_STEERED
        if answered or declined:
            met = NeedMet(need=step.met.need, answer_json=wait.answer_json if answered else "")
            return self._start(step.arguments, step.started.address, met)
        # A server that asks in mid-call may have acted already.
        ended = await Attempts(step).look_up(f"The call did not run. It needed this first: {wait.prompt} {wait.note}")
        return step.finish(Attempts.outcome_of(ended))

    def _wait_as_tool(self, arguments: str) -> None:
        step, kind = self._step, KINDS[self._tool.waits]
        try:
            wait = kind.wait_for_call(self._tool, arguments, self._means.limits)
        except ValueError as error:
            return step.finish(not_run(f"Bad arguments for {self._tool.name}: {error}"))
        if self._means.options.hold_writes:
            return step.finish(replay.unanswered(self._means, step.call) if kind.needs_somebody else kind.outcome(wait))
        wait.tool_call_id = step.call.id
        return self._run.open_wait(step, step.entry(pb.RunEvent(wait=wait)))
