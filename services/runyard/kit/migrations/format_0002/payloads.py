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
