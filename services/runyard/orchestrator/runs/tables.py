"""Webhooks that are still to be sent."""

from sqlalchemy import Column, Double, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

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
