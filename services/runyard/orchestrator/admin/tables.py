"""The admin API's own table. Keys and the audit log belong to the kit."""

from sqlalchemy import Column, Double, Table, Text

from runyard.kit.sql import metadata

# Erasures that were accepted and have not finished.
erasures = Table(
    "erasures",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("start_at", Double, nullable=False),
)
