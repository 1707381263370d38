"""What outlasts a run."""

from sqlalchemy import Column, Double, Index, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

# A row for each user, so that different users' runs never wait for one lock as they end.
run_totals = Table(
    "run_totals",
    metadata,
    Column("tenant", Text, primary_key=True),
    # Empty for users who were erased.
    Column("user_id", Text, primary_key=True),
    # The UTC date on which the runs ended.
    Column("day", Text, primary_key=True),
    Column("agent", Text, primary_key=True),
    Column("succeeded", Integer, nullable=False),
    Column("failed", Integer, nullable=False),
    Column("cancelled", Integer, nullable=False),
    Column("active_seconds", Double, nullable=False),
    Column("cost_usd", Double, nullable=False),
    # The runs whose cost is partly unknown, because a model had no price.
    Column("unpriced", Integer, nullable=False),
    Index("run_totals_by_day", "tenant", "day"),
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
