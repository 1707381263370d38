"""The engine's tables: runs, their log, their waits, what is sent to them, and the replicas that own them."""

from sqlalchemy import Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text, false, text

from runyard.kit.sql import metadata
from runyard.v1.run_pb2 import Run

# Of a run's spec and log. No process claims a run of a later format, so neighbouring releases can share a database.
RUN_FORMAT = 1
BRIEF_LENGTH = 500

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    # Whose credential it was. It differs from `user_id` when a key acts for someone.
    Column("started_by", Text, nullable=False, server_default=""),
    Column("conversation_id", Text, nullable=False),
    Column("turn", Integer, nullable=False),
    Column("request_key", Text, unique=True),
    Column("request_hash", Text),
    # For a request with `joining`: derived from its owner, its agent and what the user has said so far.
    Column("exchange", Text),
    # For a replay or a test: the user whose data it holds.
    Column("copied_from", Text),
    Column("agent", Text, nullable=False),
    Column("state", Integer, nullable=False),
    # The Run, cut short if `abridged`. The log has the whole.
    Column("brief", LargeBinary, nullable=False),
    Column("abridged", Boolean, nullable=False),
    Column("owner", Text),
    Column("epoch", Integer, nullable=False),
    # When a run with no owner may next be claimed: since when it is ready, or when a wait expires.
    Column("due_at", Double),
    # The last claim took the run from an owner that had gone silent.
    Column("orphaned", Boolean, nullable=False),
    Column("format", Integer, nullable=False, server_default="1"),
    # Raised by every answer, message and cancellation.
    Column("signals", Integer, nullable=False),
    # How many rows it has in run_messages.
    Column("messages", Integer, nullable=False, server_default="0"),
    # The log holds all of its work, and its turn may be stored. No owner takes another message for it.
    Column("concluding", Boolean, nullable=False, server_default=false()),
    Column("cancelled_by", Text),
    # Set when a backup is restored. The run may have gone further than this database knows.
    Column("restored_at", Double),
    Column("ended_at", Double),
    # 1 once the indexer has filed it, and 2 once it has filed it as it ended.
    Column("indexed", Integer, nullable=False, server_default="0"),
    Index("runs_by_tenant", "tenant", "id"),
    Index("runs_by_user", "tenant", "user_id", "id"),
    Index("runs_by_state", "tenant", "state", "id"),
    Index("runs_by_conversation", "tenant", "user_id", "conversation_id", "turn", unique=True),
)
_due, _unfinished = runs.c.due_at.is_not(None), runs.c.ended_at.is_(None)
Index("runs_due", runs.c.due_at, runs.c.tenant, sqlite_where=_due, postgresql_where=_due)
_in_line = *runs.c["tenant", "user_id", "started_by"], runs.c.epoch.desc(), runs.c.due_at
Index("runs_in_line", *_in_line, sqlite_where=_due, postgresql_where=_due)
_owned = runs.c.owner.is_not(None)
Index("runs_owned", runs.c.owner, sqlite_where=_owned, postgresql_where=_owned)
_joinable = runs.c.exchange.is_not(None)
Index("runs_by_exchange", *runs.c["exchange", "id"], sqlite_where=_joinable, postgresql_where=_joinable)
UNINDEXED = text("indexed < CASE WHEN ended_at IS NULL THEN 1 ELSE 2 END")
Index("runs_unindexed", runs.c.id, sqlite_where=UNINDEXED, postgresql_where=UNINDEXED)
_apart = runs.c.copied_from.is_not(None)
Index("runs_apart", *runs.c["tenant", "copied_from"], sqlite_where=_apart, postgresql_where=_apart)
Index(
    "runs_unfinished",
    *runs.c["tenant", "user_id", "conversation_id", "turn", "ended_at"],
    sqlite_where=_unfinished,
    postgresql_where=_unfinished,
)

replicas = Table(
    "replicas", metadata, Column("id", Text, primary_key=True), Column("lease_end", Double, nullable=False)
)

# Row 0 is the RunSpec. Each other row is a LogBatch, under the sequence of its last event. All refer to payloads.
run_log = Table(
    "run_log",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("sequence", Integer, primary_key=True, autoincrement=False),
    Column("batch", LargeBinary, nullable=False),
)

waits = Table(
    "waits",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", Text, nullable=False, index=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("started_by", Text, nullable=False),
    Column("kind", Integer, nullable=False),
    Column("name", Text, nullable=False),
    # The Wait as it opened.
    Column("opened", LargeBinary, nullable=False),
    Column("expires_at", Double),
    # What it takes for granted, while it is open.
    Column("premise", Text),
    # A WaitEnd, once it has closed. `answer` is then a Wait with the fields that the closing added.
    Column("ending", Integer),
    Column("answer", LargeBinary),
    Column("ended_at", Double),
    Column("request_id", Text),
    Index("waits_by_tenant", "tenant", "kind", "id"),
    Index("waits_by_user", "tenant", "user_id", "kind", "id"),
)
_open, _premised = waits.c.ending.is_(None), waits.c.premise.is_not(None)
Index("waits_open", *waits.c["tenant", "kind", "ending", "id"], sqlite_where=_open, postgresql_where=_open)
Index("waits_premised", *waits.c["premise", "tenant"], sqlite_where=_premised, postgresql_where=_premised)

# What callers send to a run unasked. A row outlives its use, so that a repeat of its request is known.
run_messages = Table(
    "run_messages",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", Text, nullable=False),
    Column("number", Integer, nullable=False),
    # The kind of wait that it answers, with `data` as that wait's `answer`. With none, `data` is a RunSteered.
    Column("answers", Integer),
    Column("name", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Column("taken", Boolean, nullable=False),
    Index("run_messages_by_run", "run_id", "taken"),
)


def brief_columns(run: Run) -> dict[str, bytes | bool]:
    """A run small enough to keep in its row, which every claim and signal rewrites."""
    brief = Run()
    brief.CopyFrom(run)
    brief.input, brief.output = run.input[:BRIEF_LENGTH], run.output[:BRIEF_LENGTH]
    del brief.citations[:]
    return {"brief": brief.SerializeToString(), "abridged": brief != run}
