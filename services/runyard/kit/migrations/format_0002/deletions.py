"""When each conversation was deleted."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    op.create_table(
        "deleted_conversations",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("deleted_at", sa.Double, nullable=False),
    )
