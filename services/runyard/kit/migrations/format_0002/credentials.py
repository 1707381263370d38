"""The tokens that come with runs, and users' OAuth connections."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    op.create_table(
        "run_tokens",
        sa.Column("run_id", sa.Text(), primary_key=True),
        sa.Column("credential", sa.Text(), primary_key=True),
        sa.Column("sealed_token", sa.LargeBinary(), nullable=False),
        sa.Column("refused", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "oauth_values",
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("user_id", sa.Text(), primary_key=True),
        sa.Column("credential", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("sealed_value", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("signed_in_at", sa.Double()),
    )
    op.create_index("ix_oauth_values_expires_at", "oauth_values", ["expires_at"])
