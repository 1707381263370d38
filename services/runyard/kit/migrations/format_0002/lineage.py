"""What the database says of itself: who may read it, and whether it was restored."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    compatibility = op.create_table(
        "compatibility",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("oldest_reader", sa.Text(), nullable=False),
    )
    op.bulk_insert(compatibility, [{"id": 1, "oldest_reader": "0002"}])
    lineage = op.create_table(
        "lineage",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("origin", sa.Text()),
        sa.Column("timeline", sa.Text()),
        sa.Column("restored_at", sa.Double()),
    )
    op.bulk_insert(lineage, [{"id": 1}])
