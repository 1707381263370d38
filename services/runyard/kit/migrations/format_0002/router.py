"""Usage whose cost is unknown, and the output of attempts in flight."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    for table in ("usage_totals", "quota_holds"):
        op.add_column(table, sa.Column("unpriced", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("quota_holds", sa.Column("output_tokens", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("quota_holds", sa.Column("output_usd", sa.Double(), nullable=False, server_default="0"))
