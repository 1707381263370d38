"""A person's decision on a call, or on a strategy's question. It takes `DecideApproval`."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from runyard.ext.writes import canonical
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.settings.core import Limits
from runyard.kit.sql import Record
from runyard.orchestrator.steps.waits.kind import Kind
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, Error
from runyard.v1.tool_pb2 import PrepareCallResponse


class Premise(NamedTuple):
    """What a card takes for granted. If any of it changes, the card is withdrawn."""

    tool: str
    address: str
    models: Sequence[str]

    @property
    def text(self) -> str:
        return json.dumps(self)


def wait_for(card: pb.Approval, run: Record, agent: str, limits: Limits) -> pb.Wait:
    card.id, card.run_id, card.agent, card.user = new_id("apr"), run.id, agent, run.user_id
    card.create_time.GetCurrentTime()
    wait = pb.Wait(id=card.id, kind=WAIT_KIND_APPROVAL, name=card.tool, prompt=card.reason, approval=card)
    wait.arguments_json = card.arguments_json
    # An unknown outcome waits for ever.
    if card.kind == pb.APPROVAL_KIND_BEFORE_CALL:
        wait.approval.expire_time.CopyFrom(KIND.with_deadline(wait, limits).expire_time)
    return wait


def covers(card: pb.Approval, prepared: PrepareCallResponse) -> bool:
    shown = canonical(card.edited_arguments_json or card.arguments_json)
    return shown == canonical(prepared.arguments_json) and card.address in ("", prepared.address)


def card_of(wait: pb.Wait) -> pb.Approval:
    """A card that Runyard closed counts as skipped."""
    card = wait.approval
    if wait.end:
        card.decision, card.note = card.decision or pb.DECISION_SKIP, card.note or wait.note
        card.decided_by = wait.answered_by
        if wait.end != pb.WAIT_END_ANSWERED:
            card.closed_as = wait.end
        card.decide_time.CopyFrom(wait.end_time)
    return card


class Approvals(Kind):
    kind = WAIT_KIND_APPROVAL

    def event(self, wait: pb.Wait) -> pb.RunEvent:
        if wait.end:
            return pb.RunEvent(approval_decided=pb.ApprovalDecided(approval=card_of(wait)))
        return pb.RunEvent(approval_requested=pb.ApprovalRequested(approval=wait.approval))

    def gives_way(self, wait: pb.Wait) -> bool:
        return wait.approval.kind != pb.APPROVAL_KIND_UNKNOWN_OUTCOME

    def ending(self, wait: pb.Wait) -> pb.RunEnding | None:
        if (card := wait.approval).decision != pb.DECISION_REJECT:
            return None
        message = f"{card.decided_by} rejected {card.tool or 'the run'}. {card.note}".strip()
        return pb.RunEnding(state=pb.RUN_STATE_CANCELLED, error=Error(reason="REJECTED", message=message))

    def may_answer(self, row: Record, caller: Caller) -> bool:
        return caller.user == row.user_id or caller.reviews

    def unattended(self, wait: pb.Wait) -> pb.Wait:
        return pb.Wait(kind=self.kind, end=pb.WAIT_END_ANSWERED, approval=pb.Approval(decision=pb.DECISION_APPROVE))


KIND = Approvals()
