"""Agents and their versions."""

from sqlalchemy import Boolean, Column, Double, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

agents = Table(
    "agents",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    # The newest published version, or 0.
    Column("version", Integer, nullable=False),
    # During a rollout: the version that the rest get, and the share of new conversations that get the newest.
    Column("stable_version", Integer),
    Column("percent", Integer),
    Column("draft", LargeBinary),
    # The newest version's `access` covers the older ones too.
    Column("admin_only", Boolean, nullable=False),
    Column("archived", Boolean, nullable=False),
    # The name and description, case-folded.
    Column("search_text", Text, nullable=False),
    Column("etag", Text, nullable=False),
    Column("updated_at", Double, nullable=False),
)

agent_versions = Table(
    "agent_versions",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("definition", LargeBinary, nullable=False),
    Column("notes", Text, nullable=False),
    Column("author", Text, nullable=False),
    Column("created_at", Double, nullable=False),
)
