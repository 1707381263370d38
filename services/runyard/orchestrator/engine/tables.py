"""The orchestrator's tables for runs."""

from sqlalchemy import Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("turn", Integer, nullable=False),
    Column("request_key", Text, unique=True),
    Column("request_hash", Text),
    Column("agent", Text, nullable=False),
    Column("preview", Text, nullable=False),
    Column("state", Integer, nullable=False),
    # The Run, cut short if `abridged`. The log has the whole.
    Column("brief", LargeBinary, nullable=False),
    Column("abridged", Boolean, nullable=False),
    Column("owner", Text),
    Column("epoch", Integer, nullable=False),
    # When the run may next be claimed: since when it is ready, when its lease ends, or when an approval expires.
    Column("due_at", Double),
    # The last claim took the run from an owner that had gone silent.
    Column("orphaned", Boolean, nullable=False),
    # Raised by every decision and cancellation.
    Column("signals", Integer, nullable=False),
    Column("cancelled_by", Text),
    # Set when a backup is restored. The run may have gone further than this database knows.
    Column("restored_at", Double),
    Column("ended_at", Double),
    Column("end_day", Text),
    Column("active_seconds", Double),
    Column("cost_usd", Double),
    Index("runs_by_tenant", "tenant", "id"),
    Index("runs_by_user", "tenant", "user_id", "id"),
    Index("runs_by_agent", "tenant", "agent", "id"),
    Index("runs_by_state", "tenant", "state", "id"),
    Index("runs_by_conversation", "tenant", "user_id", "conversation_id", "turn", unique=True),
)
_due, _unfinished = runs.c.due_at.is_not(None), runs.c.ended_at.is_(None)
Index("runs_due", runs.c.due_at, runs.c.tenant, sqlite_where=_due, postgresql_where=_due)
Index(
    "runs_unfinished",
    *runs.c["tenant", "user_id", "conversation_id", "turn", "ended_at"],
    sqlite_where=_unfinished,
    postgresql_where=_unfinished,
)

# Row 0 is the RunSpec. Each other row is a LogBatch, under the sequence of its last event.
run_log = Table(
    "run_log",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("sequence", Integer, primary_key=True, autoincrement=False),
    Column("data", LargeBinary, nullable=False),
)

approvals = Table(
    "approvals",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", Text, nullable=False, index=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("started_by", Text, nullable=False),
    Column("card", LargeBinary, nullable=False),
    Column("expires_at", Double),
    Column("decision", Integer),
    Column("note", Text),
    Column("decided_by", Text),
    Column("decided_at", Double),
    Column("request_id", Text),
    Index("approvals_by_tenant", "tenant", "id"),
    Index("approvals_by_user", "tenant", "user_id", "id"),
)
_pending = approvals.c.decision.is_(None)
Index("approvals_pending", *approvals.c["tenant", "decision", "id"], sqlite_where=_pending, postgresql_where=_pending)

# Turns of runs that ended while the memory service was down.
pending_turns = Table(
    "pending_turns",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("turn", Integer, nullable=False),
    Column("request", LargeBinary, nullable=False),
)

webhook_deliveries = Table(
    "webhook_deliveries",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", Text, nullable=False),
    # A hash of the webhook's URL, which may hold a secret.
    Column("receiver", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False, index=True),
)
