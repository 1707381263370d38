"""A call's latest attempt, at the tool service. All of this is safe to repeat: its ledger starts each attempt once."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count

from runyard.kit.errors import Outage, RunyardError
from runyard.kit.messages import seconds_of
from runyard.kit.retry import patiently, pause
from runyard.orchestrator.steps.call import RecordedCall, unknown
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import APPROVER_NONE, EFFECT_READ, WAIT_KIND_SIGN_IN, ToolDefinition
from runyard.v1.run_pb2 import DECISION_APPROVE, RUN_PURPOSE_REPLAY, ToolFinished
from runyard.v1.tool_pb2 import CallToolRequest, CallToolResponse, SettleCallRequest

# How long an ending run waits for a tool service that is down before it calls an outcome unknown.
SETTLE_OUTAGE_SECONDS = 15
MAX_CITATION_LENGTH = 2000
RESTORED = "The database was restored from a backup, and this call may have been made after that backup was taken."


def named_collections(collections: Sequence[str]) -> Sequence[str]:
    """To the retrieval service, naming none means all."""
    return () if "*" in collections else collections


class Attempts:
    def __init__(self, step: RecordedCall) -> None:
        assert step.started
        self._step, self._started, self._means, self._row = step, step.started, step.means, step.means.run.row

    async def send(self, tool: ToolDefinition, agent: Agent) -> CallToolResponse:
        """Every call takes all of the run's tokens along, so that they are hidden in whatever a tool echoes."""
        tokens, run_id = self._means.tokens, self._row.id
        if not (self._step.met.HasField("need") or any(each.credential for each in (tool, *self._means.spec.tools))):
            return await self._send(tool, agent, {})
        rows = await patiently(partial(tokens.rows, run_id))
        response = await self._send(tool, agent, await patiently(partial(tokens.unsealed, rows)))
        for row in rows:
            if (response.need.kind, response.need.name) == (WAIT_KIND_SIGN_IN, row.credential):
                await patiently(partial(tokens.mark_refused, row))
        return response

    async def _send(self, tool: ToolDefinition, agent: Agent, tokens: Mapping[str, str]) -> CallToolResponse:
        means, started, is_read = self._means, self._started, tool.effect == EFFECT_READ
        request = CallToolRequest(
            tool=tool.name,
            arguments_json=started.arguments_json,
            address=started.address,
            prepared=not is_read or tool.approval != APPROVER_NONE,
            call_id=started.call_id,
            attempt=started.attempt,
            effect=tool.effect,
            approval=tool.approval,
            approval_when=tool.approval_when,
            approved=bool(self._step.cards),
            met=self._step.met if self._step.met.HasField("need") else None,
            run_id=self._row.id,
            vars={**means.spec.request.vars, **self._step.vars},
            collections=named_collections(agent.context.collections),
            prefer_shared=not means.options.context.collections,
            redact_pii=means.options.redact_pii,
            tokens=tokens,
            replay=self._lacks_connections(),
        )
        try:
            if is_read:
                return await means.call(means.peers.tool.CallTool, request)
            return await (self._settle() if self._may_predate_restore() else self._write(request))
        except RunyardError as error:
            # The tool service itself failed, perhaps after it had started the call.
            return CallToolResponse(result=error.message, is_error=True, outcome_unknown=not is_read)

    def _lacks_connections(self) -> bool:
        """Whether the call must do without the OAuth connections of the user who owns the run.

        A replay always must. A test may use its starter's, unless its case was made from that same user's run.
        """
        apart = self._means.spec.apart
        return apart.purpose == RUN_PURPOSE_REPLAY or bool(apart.run_id and apart.user == self._row.user_id)

    async def _write(self, request: CallToolRequest) -> CallToolResponse:
        means, tries = self._means, count()
        async with means.run.reaching_out():
            while True:
                try:
                    return await means.peers.call(means.caller, means.peers.tool.CallTool, request)
                except Outage:
                    await pause(next(tries))
                    # The outage may have been a failover that lost this attempt's row in the ledger.
                    await means.run.confirm()

    def _may_predate_restore(self) -> bool:
        """True in a run from a backup, until a person has approved this call since."""
        approvals = (seconds_of(card.decide_time) for card in self._step.cards if card.decision == DECISION_APPROVE)
        return self._row.restored_at is not None and all(moment < self._row.restored_at for moment in approvals)

    async def look_up(self, why_not_sent: str) -> CallToolResponse:
        """How the attempt ended, if an earlier owner sent it. If none did, nobody ever will."""
        if self._started.effect == EFFECT_READ or (response := await self._settle()).is_error:
            return CallToolResponse(result=why_not_sent, is_error=True)
        response.ClearField("need")
        return response

    async def _settle(self) -> CallToolResponse:
        async with self._means.run.reaching_out():
            return await patiently(self._ask_ledger)

    async def _ask_ledger(self) -> CallToolResponse:
        """How the attempt ended. One that has not started is barred, and so fails."""
        means, request = self._means, SettleCallRequest(call_id=self._step.key, attempt=self._started.attempt)
        request.run_id = self._row.id
        response = await means.peers.call(means.caller, means.peers.tool.SettleCall, request)
        # A ledger from a backup has forgotten what went out since, so its word that nothing did is worth nothing.
        if response.is_error and self._may_predate_restore():
            return CallToolResponse(result=RESTORED, outcome_unknown=True)
        return response

    async def settle_at_the_end(self) -> ToolFinished:
        """For a run that is ending, and so cannot wait long for a tool service that is down."""
        down_since = None
        for tries in count():
            try:
                return self.outcome_of(await self._ask_ledger())
            except RunyardError as error:
                down_since = down_since or time.monotonic()
                if not isinstance(error, Outage) or time.monotonic() - down_since > SETTLE_OUTAGE_SECONDS:
                    break
                await pause(tries)
        return unknown("The tool service could not say how it ended.")

    @staticmethod
    def outcome_of(response: CallToolResponse) -> ToolFinished:
        if response.outcome_unknown:
            return unknown(response.result)
        for source in response.sources:
            source.text = source.text[:MAX_CITATION_LENGTH]
        return ToolFinished(result=response.result, is_error=response.is_error, sources=response.sources)
