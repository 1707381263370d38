"""Approvals as callers meet them: listing, deciding with or without an edit, and withdrawing those that are stale."""

import json
from functools import partial

from sqlalchemy import Connection, select

from runyard.ext.writes import canonical
from runyard.kit.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, Unavailable
from runyard.kit.identity import Caller, runyard_in
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record
from runyard.kit.sql.paging import fetch_page
from runyard.orchestrator.agents.offerings import is_unseen
from runyard.orchestrator.engine import leases, waits
from runyard.orchestrator.engine.fairness import Sender
from runyard.orchestrator.engine.log import read_spec
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.engine.tables import waits as wait_rows
from runyard.orchestrator.runs.answers import Answers
from runyard.orchestrator.runs.background import background_of
from runyard.orchestrator.steps.base import caller_of
from runyard.orchestrator.steps.waits.approval import Premise, card_of
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import APPROVER_REVIEWER, WAIT_KIND_APPROVAL
from runyard.v1.router_pb2 import ListModelsRequest
from runyard.v1.tool_pb2 import ListToolsRequest, PrepareCallRequest

RECHECK_SECONDS = 10

_row = wait_rows.c
_BRIEFLY = select(*_row["id", "run_id", *Sender._fields])
_PREMISES = select(_row.premise, _row.tenant).where(_row.premise.is_not(None)).distinct()


def _check_approver(row: Record, card: pb.Approval, caller: Caller) -> None:
    if card.approver != APPROVER_REVIEWER:
        return
    if not caller.reviews:
        raise PermissionDenied("REVIEWER_NEEDED", "this call needs a reviewer's decision")
    # An admin who acts for a user is still the same person.
    if {caller.user, caller.actor} & {row.user_id, row.started_by, *card.steered_by}:
        problem = "this call needs a reviewer other than whoever started or steered the run"
        raise PermissionDenied("REVIEWER_NEEDED", problem)


def _bad_edit(problem: str) -> InvalidArgument:
    return InvalidArgument("BAD_ARGUMENTS", problem, fields={"arguments_json": problem})


class Approvals:
    def __init__(self, database: Database, peers: Peers, answers: Answers, scheduler: Scheduler) -> None:
        self._database, self._peers, self._answers, self._scheduler = database, peers, answers, scheduler

    async def list(self, caller: Caller, request: api.ListApprovalsRequest) -> api.ListApprovalsResponse:
        query = select(wait_rows).where(_row.tenant == caller.tenant, _row.kind == WAIT_KIND_APPROVAL)
        if not caller.reviews:
            query = query.where(_row.user_id == caller.user)
        if request.run_id:
            query = query.where(_row.run_id == request.run_id)
        if request.pending_only:
            query = query.where(waits.OPEN)
        if request.decided_only:
            query = query.where(~waits.OPEN)
        rows, token = await fetch_page(self._database, query, [_row.id], request, descending=True)
        cards = map(card_of, await waits.read(self._database, rows))
        return api.ListApprovalsResponse(approvals=cards, next_page_token=token)

    async def _find(self, caller: Caller, approval_id: str) -> tuple[Record, pb.Wait]:
        found = await self._answers.find(caller, approval_id)
        if found is None or found[0].kind != WAIT_KIND_APPROVAL:
            raise NotFound("APPROVAL_NOT_FOUND", f"no approval {approval_id!r}")
        return found

    async def background(self, caller: Caller, approval_id: str) -> api.ApprovalBackground:
        row, _ = await self._find(caller, approval_id)
        if (run := await self._database.fetch_one(select(runs).where(runs.c.id == row.run_id))) is None:
            raise NotFound("RUN_NOT_FOUND", f"no run {row.run_id!r}")
        return await background_of(self._database, run, approval_id)

    async def decide(self, caller: Caller, request: api.DecideApprovalRequest) -> pb.Approval:
        row, wait = await self._find(caller, request.id)
        _check_approver(row, wait.approval, caller)
        decided = pb.Approval(decision=request.decision, note=request.note, decided_by=caller.user)
        if request.arguments_json and (not wait.end or request.request_id == row.request_id):
            decided.edited_arguments_json = await self._edit(row, wait.approval, request)
        details = {"tool": wait.name, "decision": pb.Decision.Name(request.decision)}
        details |= {"arguments": "edited"} if decided.edited_arguments_json else {}
        answer = pb.Wait(approval=decided)
        wait, ours = await self._answers.close(caller, row, answer, request.request_id, "decide", **details)
        card = card_of(wait)
        if not wait.end:
            raise FailedPrecondition("APPROVAL_EXPIRED", "this approval has expired, so its call is skipped")
        if not ours:
            how = f"{pb.Decision.Name(card.decision)} " + (
                f"by {card.decided_by}" if card.decided_by else f"({card.note})"
            )
            raise FailedPrecondition("ALREADY_DECIDED", f"this approval is already decided: {how}")
        return card

    async def _edit(self, row: Record, card: pb.Approval, request: api.DecideApprovalRequest) -> str:
        """The arguments as they would go out, checked and bound for the run's owner. Empty if they are the card's."""
        if request.decision != pb.DECISION_APPROVE:
            raise _bad_edit("arguments go only with DECISION_APPROVE")
        if not card.tool or card.kind != pb.APPROVAL_KIND_BEFORE_CALL:
            raise _bad_edit("only a call that has never gone out can be edited")
        [run] = await self._database.fetch(select(runs).where(runs.c.id == row.run_id))
        spec = await read_spec(self._database, run)
        preparing = PrepareCallRequest(tool=card.tool, arguments_json=request.arguments_json, vars=spec.request.vars)
        owner = caller_of(run, spec)
        prepared = await self._peers.call(owner, self._peers.tool.PrepareCall, preparing)
        if prepared.error:
            raise _bad_edit(prepared.error)
        return "" if canonical(prepared.arguments_json) == canonical(card.arguments_json) else prepared.arguments_json

    async def withdraw_stale(self) -> None:
        """A step checks again before it sends. This is so that nobody is shown a card that has lost its meaning."""
        for text, tenant in await self._database.fetch(_PREMISES):
            if change := await self._change_in(Premise(*json.loads(text)), tenant):
                for row in await self._database.fetch(_BRIEFLY.where(_row.premise == text, _row.tenant == tenant)):
                    await self._database.transact(partial(_withdraw, row, f"It was withdrawn: {change}."))
                    await self._scheduler.wake(row.run_id, Sender.of(row))

    async def _change_in(self, premise: Premise, tenant: str) -> str:
        runyard, peers = runyard_in(tenant), self._peers
        try:
            if premise.models:
                await peers.call(runyard, peers.router.ListModels, ListModelsRequest(models=premise.models))
            listed = await peers.call(runyard, peers.tool.ListTools, ListToolsRequest(names=[premise.tool]))
        except (NotFound, InvalidArgument) as error:
            return error.message
        except Unavailable:
            return ""
        moved = premise.address not in ("", listed.tools[0].address) and not is_unseen(listed.tools[0])
        return f"{premise.tool} now has another address" if moved else ""


def _withdraw(row: Record, note: str, connection: Connection) -> None:
    leases.signal(connection, row.run_id)
    waits.drop(connection, [row.id], pb.WAIT_END_WITHDRAWN, note)
