"""A tool call: its approval, its attempts, and what becomes of one whose outcome is unknown."""

import time
from collections.abc import Sequence
from itertools import count

from runyard.ext.text import suggest
from runyard.kit.errors import Outage, RunyardError
from runyard.kit.ids import derived_id
from runyard.kit.messages import seconds_of
from runyard.kit.retry import pause
from runyard.orchestrator.steps import replay
from runyard.orchestrator.steps.asking import cards_of, decision_on, request_approval
from runyard.orchestrator.steps.citing import numbered
from runyard.orchestrator.steps.placeholders import SURE_PLACEHOLDER, restored
from runyard.orchestrator.steps.policy import needs_approval
from runyard.orchestrator.steps.state import LiveRun, Step
from runyard.v1 import message_pb2 as common
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import ToolCall, ToolDefinition, ToolResult
from runyard.v1.tool_pb2 import CallToolRequest, CallToolResponse, PrepareCallRequest, SettleCallRequest

# How long an ending run waits for a tool service that is down before it calls an outcome unknown.
SETTLE_OUTAGE_SECONDS = 15
MAX_CITATION_LENGTH = 2000
RESTORED = "This run was restored from a backup, and may have made this call after the backup was taken."
RERUN_RISK = (
    "If you run it again, it goes out under the same idempotency key. The first attempt may have landed, or may still "
    "land, so only a receiver that honours that key will not do it twice."
)


class ToolStep:
    def __init__(self, run: LiveRun, step: Step, agent: Agent, call: ToolCall, reason: str) -> None:
        self._run, self._step, self._agent, self._call, self._reason = run, step, agent, call, reason
        step.call = call
        self._call_id = derived_id("call", run.row.id, step.key)

    async def result(self, offered: Sequence[ToolDefinition]) -> ToolResult:
        call, recorded = self._call, self._step.recorded("tool_finished")
        if recorded:
            finished = recorded[0].event.tool_finished
        else:
            finished = await self._perform(offered)
            finished.tool, finished.tool_call_id = call.tool, call.id
            self._step.append(tool_finished=finished)
        result = ToolResult(call_id=call.id, tool=call.tool, result=finished.result, is_error=finished.is_error)
        if finished.sources:
            result.numbered = numbered(finished, self._run.log.entries)
        return result

    async def _perform(self, offered: Sequence[ToolDefinition]) -> pb.ToolFinished:
        run, call = self._run, self._call
        tool = next((tool for tool in offered if tool.name == call.tool), None)
        if tool is None:
            nearest = suggest(call.tool, (tool.name for tool in offered))
            return pb.ToolFinished(result=f"this agent has no tool {call.tool!r}{nearest}", is_error=True)
        if started := self._step.recorded("tool_started"):
            return await self._attempt(tool, started[0].event.tool_started.arguments_json)
        if cards := cards_of(self._step):
            return await self._attempt_if_approved(tool, cards[0])
        if answer := replay.recorded_result(run, call):
            return answer
        arguments = call.arguments_json
        if run.options.redact_pii and (unknown := SURE_PLACEHOLDER.search(arguments := await restored(run, arguments))):
            message = f"The call did not run: {unknown[0]} stands for personal data that this run does not have."
            return pb.ToolFinished(result=message, is_error=True)
        if tool.approval == common.APPROVER_NONE and tool.effect == common.EFFECT_READ:
            return await self._attempt(tool, arguments)

        request = PrepareCallRequest(tool=tool.name, arguments_json=arguments, vars=run.spec.request.vars)
        prepared = await run.call(run.node.peers.tool.PrepareCall, request)
        if prepared.error:
            return pb.ToolFinished(result=prepared.error, is_error=True)
        must_ask = needs_approval(run, tool, prepared.arguments_json)
        if run.options.hold_writes and (must_ask or tool.effect != common.EFFECT_READ):
            return replay.held_back(call)
        if not must_ask:
            return await self._attempt(tool, prepared.arguments_json)
        return await self._attempt_if_approved(
            tool, self._ask(tool, prepared.arguments_json, pb.APPROVAL_KIND_BEFORE_CALL)
        )

    def _ask(
        self, tool: ToolDefinition, arguments: str, kind: pb.ApprovalKind.ValueType, detail: str = ""
    ) -> pb.Approval:
        card = pb.Approval(tool=tool.name, arguments_json=arguments, kind=kind, reason=self._reason, detail=detail)
        card.approver, card.idempotency_key = max(tool.approval, common.APPROVER_OWNER), self._call_id
        return request_approval(self._run, self._step, card)

    async def _attempt_if_approved(self, tool: ToolDefinition, card: pb.Approval) -> pb.ToolFinished:
        approval = await decision_on(self._run, self._step, card)
        if approval.decision == pb.DECISION_APPROVE:
            return await self._attempt(tool, card.arguments_json)
        return _not_run(approval)

    async def _attempt(self, tool: ToolDefinition, arguments: str) -> pb.ToolFinished:
        """Attempt 0, and then one more for each time that a person says to run it again."""
        run, step = self._run, self._step
        unknown = [card for card in cards_of(step) if card.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME]
        attempt = 0
        while True:
            if attempt == len(unknown):
                response = await self._send(tool, arguments, attempt)
                if not response.outcome_unknown:
                    return _finished(response)
                detail = f"{response.result}\n\n{RERUN_RISK}"
                unknown.append(self._ask(tool, arguments, pb.APPROVAL_KIND_UNKNOWN_OUTCOME, detail))
            approval = await decision_on(run, step, unknown[attempt])
            if approval.decision != pb.DECISION_APPROVE:
                return _not_run(approval)
            attempt += 1

    async def _send(self, tool: ToolDefinition, arguments: str, attempt: int) -> CallToolResponse:
        """Safe to repeat: the tool service's ledger starts each attempt at most once."""
        run = self._run
        sent = {"tool": tool.name, "arguments_json": arguments, "call_id": self._call_id}
        if attempt == len(self._step.recorded("tool_started")):
            self._step.append(tool_started=pb.ToolStarted(**sent, attempt=attempt, effect=tool.effect))
        request = CallToolRequest(
            **sent,
            attempt=attempt,
            effect=tool.effect,
            approval=tool.approval,
            approval_when=tool.approval_when,
            approved=bool(self._step.recorded("approval_decided")),
            run_id=run.row.id,
            vars=run.spec.request.vars,
            collections=named_collections(self._agent.context.collections),
            redact_pii=run.options.redact_pii,
        )
        try:
            if tool.effect == common.EFFECT_WRITE and self._may_predate_restore():
                return await self._look_up(attempt)
            return await run.call(run.node.peers.tool.CallTool, request)
        except RunyardError as error:
            # The tool service itself failed, perhaps after it had started the call.
            return CallToolResponse(
                result=error.message, is_error=True, outcome_unknown=tool.effect != common.EFFECT_READ
            )

    def _may_predate_restore(self) -> bool:
        """True in a run from a backup, until a person has decided on this call since."""
        restored_at = self._run.row.restored_at
        decisions = (entry.event.approval_decided.approval for entry in self._step.recorded("approval_decided"))
        return restored_at is not None and all(seconds_of(decision.decide_time) < restored_at for decision in decisions)

    async def _look_up(self, attempt: int) -> CallToolResponse:
        request = SettleCallRequest(call_id=self._call_id, attempt=attempt, run_id=self._run.row.id)
        response = await self._run.call(self._run.node.peers.tool.SettleCall, request)
        return CallToolResponse(result=RESTORED, outcome_unknown=True) if response.is_error else response


def named_collections(collections: Sequence[str]) -> Sequence[str]:
    """To the retrieval service, naming none means all."""
    return () if "*" in collections else collections


def _finished(response: CallToolResponse) -> pb.ToolFinished:
    for source in response.sources:
        source.text = source.text[:MAX_CITATION_LENGTH]
    return pb.ToolFinished(result=response.result, is_error=response.is_error, sources=response.sources)


def _not_run(approval: pb.Approval) -> pb.ToolFinished:
    if approval.decision == pb.DECISION_ALREADY_DONE:
        return pb.ToolFinished(result=approval.note or "A person confirmed that this was done.")
    if approval.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME:
        return _unknown(f"A person chose not to run it again. {approval.note}")
    return pb.ToolFinished(result=f"The call was skipped and did not run. {approval.note}".strip(), is_error=True)


def _unknown(detail: str) -> pb.ToolFinished:
    # Not an error, or the model might try again.
    result = f"This call may or may not have taken effect. Do not repeat it. {detail}".strip()
    return pb.ToolFinished(result=result, outcome_unknown=True)


async def close_open_call(run: LiveRun, step: Step) -> None:
    """As a run ends: drops a read or a call that never started, and records how a write ended."""
    if step.recorded("tool_finished"):
        return
    started = [entry.event.tool_started for entry in step.recorded("tool_started")]
    if started and started[-1].effect != common.EFFECT_READ:
        finished = await _settle(run, started[-1])
    else:
        finished = pb.ToolFinished(result="The run ended before this call could run or finish.", is_error=True)
    assert step.call
    finished.tool, finished.tool_call_id = step.call.tool, step.call.id
    step.append(tool_finished=finished)


async def _settle(run: LiveRun, started: pb.ToolStarted) -> pb.ToolFinished:
    peers = run.node.peers
    request = SettleCallRequest(call_id=started.call_id, attempt=started.attempt, run_id=run.row.id)
    down_since = None
    for tries in count():
        try:
            response = await peers.call(run.caller, peers.tool.SettleCall, request)
        except RunyardError as error:
            down_since = down_since or time.monotonic()
            if not isinstance(error, Outage) or time.monotonic() - down_since > SETTLE_OUTAGE_SECONDS:
                break
            await pause(tries)
        else:
            # After an attempt of unknown outcome, only a success settles the call.
            if response.outcome_unknown or (started.attempt and response.is_error):
                return _unknown(response.result)
            return _finished(response)
    return _unknown("The tool service could not say how it ended.")
