"""A call that lacks its user's credential. The answer is a token, which the wait itself never holds."""

from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings.core import Limits
from runyard.kit.sql import Record
from runyard.orchestrator.steps.tokens import token_in
from runyard.orchestrator.steps.waits.kind import Kind, parsed
from runyard.v1.message_pb2 import WAIT_KIND_SIGN_IN
from runyard.v1.orchestrator_pb2 import AnswerWaitRequest
from runyard.v1.run_pb2 import RunEvent, Wait


def as_others_see(event: RunEvent) -> RunEvent:
    """For a watcher who is not the run's owner. The event keeps its place in the sequence, and says nothing."""
    if event.wait.kind != WAIT_KIND_SIGN_IN:
        return event
    return RunEvent(run_id=event.run_id, sequence=event.sequence, step=event.step, agent=event.agent, time=event.time)


class SignIns(Kind):
    kind = WAIT_KIND_SIGN_IN

    def may_answer(self, row: Record, caller: Caller) -> bool:
        return bool(caller.user == row.user_id)

    def tokens_in(self, wait: Wait, request: AnswerWaitRequest, limits: Limits) -> dict[str, str]:
        if request.is_error:
            return {}
        return {wait.name: token_in(parsed("answer_json", request.answer_json, limits), "answer_json")}

    async def accept(
        self, wait: Wait, request: AnswerWaitRequest, caller: Caller, limits: Limits, peers: Peers
    ) -> Wait:
        return Wait(is_error=True, note="The user declined.") if request.is_error else Wait()


KIND = SignIns()
