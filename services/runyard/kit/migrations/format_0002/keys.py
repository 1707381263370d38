"""Data keys, and the secrets that they seal."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    op.create_table(
        "data_keys",
        sa.Column("generation", sa.Integer(), autoincrement=False, primary_key=True),
        sa.Column("id", sa.LargeBinary(), nullable=False),
        sa.Column("wraps", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "lasting_keys",
        sa.Column("purpose", sa.Text(), primary_key=True),
        sa.Column("sealed_keys", sa.LargeBinary(), nullable=False),
    )
