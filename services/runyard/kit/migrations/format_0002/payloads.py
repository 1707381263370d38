"""Payloads, and the turns that refer to them."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    op.create_table(
        "payloads",
        sa.Column("key", sa.LargeBinary, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "payload_holders",
        sa.Column("holder", sa.Text, primary_key=True),
        sa.Column("key", sa.LargeBinary, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_payload_holders_key", "payload_holders", ["key"])

    # Stored turns read as they are. The new names stop a process of 0.1.0, which could neither read a packed turn
    # nor delete its payloads.
    op.execute("ALTER TABLE turns RENAME COLUMN messages TO body")
    op.execute("ALTER TABLE conversations RENAME COLUMN user_id TO owner")
    op.add_column("turns", sa.Column("writes", sa.LargeBinary))
    op.add_column("turns", sa.Column("unknown_outcome", sa.Boolean, nullable=False, server_default=sa.false()))
    wrote = sa.text("writes IS NOT NULL")
    op.create_index(
        "turns_that_wrote",
        "turns",
        ["conversation", "unknown_outcome", "through"],
        sqlite_where=wrote,
        postgresql_where=wrote,
    )
    op.add_column("conversations", sa.Column("recapped", sa.LargeBinary))
    op.add_column("conversations", sa.Column("pruned_through", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("conversations", sa.Column("oldest_at", sa.Double, nullable=False, server_default="0"))
    op.execute("UPDATE conversations SET oldest_at = created_at")
    op.create_index("ix_conversations_oldest_at", "conversations", ["oldest_at"])
