"""Waits in place of approvals, and the tables of the engine that serves them."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

from runyard.ext.writes import canonical
from runyard.kit.ids import derived_id
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import LogBatch
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, Usage

PAGE = 500


def upgrade() -> None:
    # A process of format 0001 names these columns in every statement that could misread or misuse the new rows.
    op.alter_column("run_log", "data", new_column_name="batch")
    op.alter_column("pending_turns", "request", new_column_name="packed_request")
    for column in ("end_day", "active_seconds", "cost_usd"):
        op.drop_column("runs", column)
    op.add_column("runs", sa.Column("format", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("runs", sa.Column("messages", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("runs", sa.Column("concluding", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("runs", sa.Column("exchange", sa.Text()))
    joinable = sa.text("exchange IS NOT NULL")
    op.create_index("runs_by_exchange", "runs", ["exchange", "id"], sqlite_where=joinable, postgresql_where=joinable)
    op.add_column("runs", sa.Column("started_by", sa.Text(), nullable=False, server_default=""))
    due, in_line = sa.text("due_at IS NOT NULL"), ("tenant", "user_id", "started_by", sa.text("epoch DESC"), "due_at")
    op.create_index("runs_in_line", "runs", in_line, sqlite_where=due, postgresql_where=due)
    owned = sa.text("owner IS NOT NULL")
    op.create_index("runs_owned", "runs", ["owner"], sqlite_where=owned, postgresql_where=owned)
    op.create_table(
        "replicas", sa.Column("id", sa.Text(), primary_key=True), sa.Column("lease_end", sa.Double(), nullable=False)
    )
    op.create_table(
        "run_messages",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("answers", sa.Integer()),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.Column("taken", sa.Boolean(), nullable=False),
        sa.Index("run_messages_by_run", "run_id", "taken"),
    )
    _move_approvals(_create_waits())
    doubts = op.create_table(
        "doubts",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Text(), nullable=False, index=True),
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
    )
    found: dict[str, dict[str, Any]] = {}
    for run in _rows("SELECT id, tenant, user_id, conversation_id, brief, ended_at FROM runs"):
        if run.ended_at is None or pb.Run.FromString(run.brief).unknown_outcomes:
            found |= _upgrade_log(run)
    op.bulk_insert(doubts, list(found.values()))


def _rows(query: str) -> Any:
    after = ""
    paged = sa.text(f"{query} WHERE id > :after ORDER BY id LIMIT {PAGE}")
    while rows := op.get_bind().execute(paged, {"after": after}).all():
        yield from rows
        after = rows[-1].id


def _create_waits() -> sa.Table:
    is_open, premised = sa.text("ending IS NULL"), sa.text("premise IS NOT NULL")
    return op.create_table(
        "waits",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Text(), nullable=False, index=True),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("started_by", sa.Text(), nullable=False),
        sa.Column("kind", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("opened", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("premise", sa.Text()),
        sa.Column("ending", sa.Integer()),
        sa.Column("answer", sa.LargeBinary()),
        sa.Column("ended_at", sa.Double()),
        sa.Column("request_id", sa.Text()),
        sa.Index("waits_by_tenant", "tenant", "kind", "id"),
        sa.Index("waits_by_user", "tenant", "user_id", "kind", "id"),
        sa.Index("waits_open", "tenant", "kind", "ending", "id", sqlite_where=is_open, postgresql_where=is_open),
        sa.Index("waits_premised", "premise", "tenant", sqlite_where=premised, postgresql_where=premised),
    )


def _wait_of(card: pb.Approval) -> pb.Wait:
    wait = pb.Wait(id=card.id, kind=WAIT_KIND_APPROVAL, run_id=card.run_id, agent=card.agent, approval=card)
    wait.name, wait.prompt, wait.arguments_json = card.tool, card.reason, card.arguments_json
    wait.create_time.CopyFrom(card.create_time)
    if card.HasField("expire_time"):
        wait.expire_time.CopyFrom(card.expire_time)
    if card.decision:
        wait.end, wait.answered_by = _ending(card.decided_by, card.note), card.decided_by
    return wait


def _ending(decided_by: str | None, note: str) -> pb.WaitEnd.ValueType:
    return pb.WAIT_END_ANSWERED if decided_by else pb.WAIT_END_EXPIRED if "expired" in note else pb.WAIT_END_RUN_ENDED


def _move_approvals(waits: sa.Table) -> None:
    for row in _rows("SELECT * FROM approvals"):
        card = pb.Approval.FromString(row.card)
        values = {
            name: getattr(row, name) for name in ("id", "run_id", "tenant", "user_id", "started_by", "expires_at")
        }
        values |= {"kind": WAIT_KIND_APPROVAL, "name": card.tool, "opened": _wait_of(card).SerializeToString()}
        if row.decision is not None:
            decided = pb.Approval(decision=row.decision, note=row.note, decided_by=row.decided_by)
            values["answer"] = pb.Wait(approval=decided, answered_by=row.decided_by).SerializeToString()
            values |= {"ending": _ending(row.decided_by, row.note), "ended_at": row.decided_at}
            values["request_id"] = row.request_id
        elif card.tool and card.kind == pb.APPROVAL_KIND_BEFORE_CALL:
            # These cards showed no address, so only the loss of their tool can withdraw them.
            values["premise"] = json.dumps([card.tool, "", []])
        op.get_bind().execute(waits.insert(), values)
    op.drop_table("approvals")


def _upgrade_log(run: Any) -> dict[str, dict[str, Any]]:
    """Gives an unfinished run's entries their waits and stakes. Returns the rows for its writes that are in doubt."""
    connection, this = op.get_bind(), {"run": run.id}
    read = sa.text("SELECT sequence, batch FROM run_log WHERE run_id = :run AND sequence > 0 ORDER BY sequence")
    write = sa.text("UPDATE run_log SET batch = :batch WHERE run_id = :run AND sequence = :sequence")
    started: dict[str, pb.ToolStarted] = {}
    in_doubt: set[str] = set()
    for sequence, data in connection.execute(read, this).all():
        batch = LogBatch.FromString(data)
        for event in (entry.event for entry in batch.entries):
            if event.HasField("approval_requested") or event.HasField("approval_decided"):
                card = (
                    event.approval_requested if event.HasField("approval_requested") else event.approval_decided
                ).approval
                event.wait.CopyFrom(_wait_of(card))
                if card.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME:
                    in_doubt.add(event.step)
            elif (allowance := event.model_started.allowance).ListFields():
                # How far an open call had come was not recorded. Half leaves room to make it again.
                stake = Usage(output_tokens=allowance.tokens // 2, cost_usd=allowance.cost_usd / 2, estimated=True)
                event.model_started.at_stake.CopyFrom(stake)
            elif event.HasField("tool_started"):
                started[event.step] = event.tool_started
            elif event.HasField("tool_finished"):
                (in_doubt.add if event.tool_finished.outcome_unknown else in_doubt.discard)(event.step)
        if run.ended_at is None:
            connection.execute(write, this | {"sequence": sequence, "batch": batch.SerializeToString()})
    rows = {}
    for call in (started[step] for step in in_doubt):
        doubt = derived_id(
            "doubt", run.tenant, run.user_id, run.conversation_id, call.tool, canonical(call.arguments_json)
        )
        rows[doubt] = {"id": doubt, "run_id": run.id, "call_id": call.call_id, "attempt": call.attempt}
    return rows
