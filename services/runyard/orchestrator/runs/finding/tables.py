"""What the indexer keeps."""

from sqlalchemy import ARRAY, BigInteger, Column, Double, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

# The one index behind every filter. See `terms.py`.
run_terms = Table(
    "run_terms",
    metadata,
    Column("term", BigInteger, primary_key=True, autoincrement=False),
    Column("run_id", Text, primary_key=True),
    sqlite_with_rowid=False,
)

# Each run's input, as it is searched. Its trigrams are indexed as `run_trigrams`: by GIN, or on SQLite by FTS5.
run_texts = Table(
    "run_texts",
    metadata,
    # FTS5's key, which sorts as the id does.
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("run_id", Text, nullable=False, unique=True),
    Column("text", Text, nullable=False),
    # Their hashes, on PostgreSQL alone.
    Column("trigrams", ARRAY(Integer).with_variant(LargeBinary, "sqlite")),
)

run_totals = Table(
    "run_totals",
    metadata,
    Column("tenant", Text, primary_key=True),
    # Each run counts in its user's row, and in the tenant's, where this is empty.
    Column("user_id", Text, primary_key=True),
    # The UTC date on which the runs ended.
    Column("day", Text, primary_key=True),
    Column("agent", Text, primary_key=True),
    Column("agent_version", Integer, primary_key=True, autoincrement=False),
    # Empty unless they failed.
    Column("reason", Text, primary_key=True),
    Column("succeeded", Integer, nullable=False),
    Column("failed", Integer, nullable=False),
    Column("cancelled", Integer, nullable=False),
    Column("active_seconds", Double, nullable=False),
    Column("cost_usd", Double, nullable=False),
    # The runs whose cost is partly unknown, because a model had no price.
    Column("unpriced", Integer, nullable=False),
    Column("rated_good", Integer, nullable=False),
    Column("rated_bad", Integer, nullable=False),
)
