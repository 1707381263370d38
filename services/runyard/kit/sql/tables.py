"""What a database says of itself. Each table has one row."""

from sqlalchemy import Column, Double, Integer, Table, Text

from runyard.kit.sql.database import metadata

# A release whose newest format is older than this must not use the database.
compatibility = Table(
    "compatibility",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("oldest_reader", Text, nullable=False),
)

# Only `restores.py` may write this row, and no migration may rewrite the table: either would look like a restore.
lineage = Table(
    "lineage",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    # Where the row was written. Null until a process first looks, and always on SQLite.
    Column("origin", Text),
    Column("timeline", Text),
    Column("restored_at", Double),
)
