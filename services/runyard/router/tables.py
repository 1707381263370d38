"""The router's tables. A day is a UTC date, as YYYY-MM-DD."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Table, Text, false

from runyard.kit.sql import metadata

usage_totals = Table(
    "usage_totals",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("day", Text, primary_key=True),
    # Empty once the user is erased.
    Column("user_id", Text, primary_key=True),
    Column("agent", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("calls", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cache_read_tokens", BigInteger, nullable=False),
    Column("cache_write_tokens", BigInteger, nullable=False),
    Column("cost_usd", Double, nullable=False),
    Column("estimated", Boolean, nullable=False),
    Column("unpriced", Boolean, nullable=False, server_default=false()),
)

# Attempts in flight, and the money kept for each. One that expires is charged its estimates, and frees the rest.
quota_holds = Table(
    "quota_holds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("day", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("calls", BigInteger, nullable=False),
    Column("cost_usd", Double, nullable=False),
    # Estimates of what was sent, and of what has come back so far.
    Column("input_tokens", BigInteger, nullable=False),
    Column("input_usd", Double, nullable=False),
    Column("output_tokens", BigInteger, nullable=False, server_default="0"),
    Column("output_usd", Double, nullable=False, server_default="0"),
    Column("unpriced", Boolean, nullable=False, server_default=false()),
    # The totals hold the call and those estimates. The row stays a day, in case the attempt does settle.
    Column("charged", Boolean, nullable=False, default=False),
    Column("expires_at", Double, nullable=False),
    Index("quota_holds_by_user", "tenant", "day", "user_id"),
)
