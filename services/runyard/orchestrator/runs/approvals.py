"""Approvals as rows: listing them, deciding them and closing them."""

import time
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, select, update

from runyard.kit.audit import audit
from runyard.kit.errors import FailedPrecondition, NotFound, PermissionDenied
from runyard.kit.identity import Caller
from runyard.kit.messages import timestamp
from runyard.kit.sql import Database, Record, column_text
from runyard.kit.sql.paging import fetch_page
from runyard.orchestrator.engine import leases
from runyard.orchestrator.engine.tables import approvals, runs
from runyard.v1.access_pb2 import ROLE_UNSPECIFIED
from runyard.v1.message_pb2 import APPROVER_REVIEWER
from runyard.v1.orchestrator_pb2 import DecideApprovalRequest, ListApprovalsRequest, ListApprovalsResponse
from runyard.v1.run_pb2 import DECISION_SKIP, Approval, Decision

PENDING = approvals.c.decision.is_(None)


def _approval(row: Record) -> Approval:
    card = Approval.FromString(row.card)
    card.MergeFrom(
        Approval(decision=row.decision, note=row.note, decided_by=row.decided_by, decide_time=timestamp(row.decided_at))
    )
    return card


def _visible_to(caller: Caller) -> ColumnElement[bool]:
    of_tenant = approvals.c.tenant == caller.tenant
    return of_tenant if caller.reviews else of_tenant & (approvals.c.user_id == caller.user)


async def list_approvals(database: Database, request: ListApprovalsRequest, caller: Caller) -> ListApprovalsResponse:
    query = select(approvals).where(_visible_to(caller))
    if request.run_id:
        query = query.where(approvals.c.run_id == request.run_id)
    if request.pending_only:
        query = query.where(PENDING)
    rows, token = await fetch_page(database, query, [approvals.c.id], request, descending=True)
    return ListApprovalsResponse(approvals=map(_approval, rows), next_page_token=token)


def _check_approver(row: Record, caller: Caller) -> None:
    if Approval.FromString(row.card).approver != APPROVER_REVIEWER:
        return
    if not caller.reviews:
        raise PermissionDenied("REVIEWER_NEEDED", "this call needs a reviewer's decision")
    # An admin who acts for a user is still the same person.
    if {caller.user, caller.actor} & {row.user_id, row.started_by}:
        raise PermissionDenied("REVIEWER_NEEDED", "this call needs a reviewer other than whoever started the run")


async def decide(database: Database, request: DecideApprovalRequest, caller: Caller) -> Approval:
    this = approvals.c.id == request.id

    def work(connection: Connection) -> Approval:
        row = connection.execute(select(approvals).where(this, _visible_to(caller))).first()
        if row is None:
            raise NotFound("APPROVAL_NOT_FOUND", f"no approval {request.id!r}")
        _check_approver(row, caller)
        # With the run locked, its decisions and its cancellation come one at a time.
        run = select(runs.c.cancelled_by).where(runs.c.id == row.run_id).with_for_update(key_share=True)
        cancelled = connection.scalar(run) is not None
        row = connection.execute(select(approvals).where(this).with_for_update()).one()
        if row.decision is not None:
            repeated = (row.request_id, row.decided_by, row.decision) == (
                request.request_id,
                caller.user,
                request.decision,
            )
            if request.request_id and repeated:
                return _approval(row)
            by = f"by {row.decided_by}" if row.decided_by else f"({row.note})"
            raise FailedPrecondition(
                "ALREADY_DECIDED", f"this approval is already decided: {Decision.Name(row.decision)} {by}"
            )
        if cancelled:
            raise FailedPrecondition("RUN_CANCELLED", "the run has been cancelled")
        if row.expires_at is not None and row.expires_at <= time.time():
            raise FailedPrecondition("APPROVAL_EXPIRED", "this approval has expired, so its call is skipped")
        values = {"decision": request.decision, "note": column_text(request.note), "request_id": request.request_id}
        values |= {"decided_by": caller.user, "decided_at": time.time()}
        approval = _approval(
            connection.execute(update(approvals).where(this).values(values).returning(approvals)).one()
        )
        leases.signal(connection, row.run_id)
        decision = Decision.Name(request.decision)
        audit(connection, caller, "approval.decide", row.id, run=row.run_id, tool=approval.tool, decision=decision)
        return approval

    return await database.transact(work)


async def decided(database: Database, ids: Sequence[str]) -> list[Approval]:
    query = select(approvals).where(approvals.c.id.in_(ids), ~PENDING).order_by(approvals.c.decided_at)
    return [_approval(row) for row in await database.fetch(query)]


async def close_pending(database: Database, run: Record, *, only_expired: bool) -> None:
    """Skips a run's approvals that nobody decided in time, or all of them as the run ends."""
    note = "The approval expired before anyone decided." if only_expired else "The run ended before anyone decided."
    closing = update(approvals).where(approvals.c.run_id == run.id, PENDING)
    if only_expired:
        closing = closing.where(approvals.c.expires_at <= time.time())

    def work(connection: Connection) -> None:
        closed = closing.values(decision=DECISION_SKIP, note=note, decided_at=time.time()).returning(approvals.c.id)
        for approval_id in connection.scalars(closed).all():
            runyard = Caller(run.tenant, "runyard", ROLE_UNSPECIFIED, "runyard")
            audit(connection, runyard, "approval.expire" if only_expired else "approval.close", approval_id, run=run.id)

    await database.transact(work)
