"""The tool service's tables."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

# The ledger: one row for each attempt at a call that may change something.
tool_calls = Table(
    "tool_calls",
    metadata,
    Column("call_id", Text, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("tool", Text, nullable=False),
    # open, succeeded, failed, in_need, paused, unknown or erased.
    Column("state", Text, nullable=False),
    Column("holder", Text, nullable=False, default=""),
    Column("lease_until", Double, nullable=False, default=0),
    Column("repeatable", Boolean, nullable=False, default=False),
    Column("takeovers", Integer, nullable=False, default=0),
    # A CallToolResponse, packed by kit.payloads, once the state is no longer open. Before that, a NeedMet
    # if the attempt carries the answer for a paused one.
    Column("response", LargeBinary),
    Index("tool_calls_by_run", "run_id"),
    Index("tool_calls_by_user", "tenant", "user_id"),
)

tasks = Table(
    "tasks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("title", Text, nullable=False),
    Column("description", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("tasks_by_tenant", "tenant", "created_at", "id"),
    Index("tasks_by_user", "tenant", "user_id", "created_at", "id"),
)

tool_use = Table(
    "tool_use",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("tool", Text, primary_key=True),
    Column("calls", BigInteger, nullable=False),
    Column("errors", BigInteger, nullable=False),
)

# What the OAuth client keeps for each user of an `oauth` credential.
oauth_values = Table(
    "oauth_values",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("user_id", Text, primary_key=True),
    Column("credential", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("sealed_value", LargeBinary, nullable=False),
    Column("expires_at", Double, index=True),
    # Set on the row that holds the tokens.
    Column("signed_in_at", Double),
)
