"""What a database says of itself."""

from sqlalchemy import Column, Double, Integer, LargeBinary, Table, Text

from runyard.kit.sql.database import metadata

# One row. A release whose newest format is older than this must not use the database.
compatibility = Table(
    "compatibility",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("oldest_reader", Text, nullable=False),
)

# One row, which only `restores.py` may write. Any other update, or a rewrite of the table, looks like a restore.
lineage = Table(
    "lineage",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    # Where the row was written. Null on SQLite.
    Column("origin", Text),
    Column("timeline", Text),
    Column("restored_at", Double),
)

# Empty but for a moment: after a write has failed, a row here shows that there is room again.
write_probes = Table(
    "write_probes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("filler", LargeBinary, nullable=False),
)
