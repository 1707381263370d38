"""Triggers and their firings."""

from sqlalchemy import Boolean, Column, Double, ForeignKey, Index, Integer, LargeBinary, Table, Text, text

from runyard.kit.sql import metadata

triggers = Table(
    "triggers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("definition", LargeBinary, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("role", Integer, nullable=False),
    Column("from_extension", Boolean, nullable=False),
    # A webhook's.
    Column("sealed_secret", LargeBinary),
    # A schedule's.
    Column("next_at", Double),
    # Firings that were not skipped. A change tells one firing that another got in first.
    Column("fired", Integer, nullable=False, default=0),
    Column("last_run_id", Text, nullable=False, default=""),
    Column("last_problem", Text, nullable=False, default=""),
    Index("triggers_by_name", "tenant", "name", unique=True),
    Index("triggers_by_time", "next_at"),
)

trigger_firings = Table(
    "trigger_firings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("trigger_id", Text, ForeignKey("triggers.id", ondelete="CASCADE"), nullable=False),
    # The CreateRunRequest, until its run exists.
    Column("request", LargeBinary),
    # Empty for a firing that was skipped.
    Column("run_id", Text, nullable=False, default=""),
    Column("created_at", Double, nullable=False),
    # When a schedule's firing fell due, which for one that catches up is long before it was created.
    Column("due_at", Double),
    # Whose credential asked for it, until its run exists.
    Column("fired_by", Text),
    Index("trigger_firings_by_trigger", "trigger_id"),
    Index(
        "trigger_firings_unstarted",
        "created_at",
        sqlite_where=text("request IS NOT NULL"),
        postgresql_where=text("request IS NOT NULL"),
    ),
)
