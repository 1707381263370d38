"""A step that waits for a person."""

import asyncio
import time

from sqlalchemy import Connection

from runyard.kit.ids import new_id
from runyard.kit.messages import seconds_of, timestamp
from runyard.kit.sql import upsert
from runyard.orchestrator.engine.tables import approvals
from runyard.orchestrator.runs import webhooks
from runyard.orchestrator.steps.state import LiveRun, Step
from runyard.v1.run_pb2 import (
    APPROVAL_KIND_BEFORE_CALL,
    DECISION_REJECT,
    RUN_STATE_CANCELLED,
    Approval,
    ApprovalDecided,
    ApprovalRequested,
)


def request_approval(run: LiveRun, step: Step, card: Approval) -> Approval:
    """The card becomes a row in the commit that holds its event, so what is shown is what a resumed run sends."""
    row, now = run.row, time.time()
    card.MergeFrom(
        Approval(id=new_id("apr"), run_id=row.id, agent=step.agent, user=row.user_id, create_time=timestamp(now))
    )
    if card.kind == APPROVAL_KIND_BEFORE_CALL:
        card.MergeFrom(Approval(expire_time=timestamp(now + run.node.settings.limits.approval_seconds)))

    def store(connection: Connection) -> None:
        values = {"id": card.id, "run_id": row.id, "tenant": row.tenant, "user_id": row.user_id}
        values |= {"started_by": run.spec.actor, "card": card.SerializeToString(), "expires_at": expiry_of(card)}
        if connection.scalar(upsert(approvals).on_conflict_do_nothing().returning(approvals.c.id), values):
            webhooks.announce(connection, run.node.settings, row, "approval.pending", card)

    step.append(rider=store, approval_requested=ApprovalRequested(approval=card))
    return card


def expiry_of(card: Approval) -> float | None:
    return seconds_of(card.expire_time) if card.HasField("expire_time") else None


def cards_of(step: Step) -> list[Approval]:
    return [entry.event.approval_requested.approval for entry in step.recorded("approval_requested")]


async def decision_on(run: LiveRun, step: Step, card: Approval) -> Approval:
    for entry in step.recorded("approval_decided"):
        if entry.event.approval_decided.approval.id == card.id:
            return entry.event.approval_decided.approval
    decided = run.awaited[card.id] = asyncio.Future()
    run.attention.set()
    try:
        return await decided
    finally:
        run.awaited.pop(card.id, None)


def pending_requests(run: LiveRun) -> dict[str, tuple[Step, Approval]]:
    pending = {}
    for entry in run.log.entries:
        if entry.event.HasField("approval_requested"):
            card = entry.event.approval_requested.approval
            pending[card.id] = Step.of(run.log, entry), card
        elif entry.event.HasField("approval_decided"):
            del pending[entry.event.approval_decided.approval.id]
    return pending


def end_if_rejected(run: LiveRun, approval: Approval) -> None:
    if approval.decision == DECISION_REJECT:
        message = f"{approval.decided_by} rejected {approval.tool or 'the run'}. {approval.note}"
        run.end(RUN_STATE_CANCELLED, "REJECTED", message.strip())


def record_decision(run: LiveRun, step: Step, approval: Approval) -> None:
    step.append(approval_decided=ApprovalDecided(approval=approval))
    end_if_rejected(run, approval)
    if not run.ending and (waiter := run.awaited.pop(approval.id, None)):
        waiter.set_result(approval)
