"""Totals of finished runs."""

import sqlalchemy as sa
from alembic import op

from runyard.v1.run_pb2 import RUN_STATE_CANCELLED, RUN_STATE_FAILED, RUN_STATE_SUCCEEDED


def upgrade() -> None:
    op.create_table(
        "run_totals",
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("succeeded", sa.Integer(), nullable=False),
        sa.Column("failed", sa.Integer(), nullable=False),
        sa.Column("cancelled", sa.Integer(), nullable=False),
        sa.Column("active_seconds", sa.Double(), nullable=False),
        sa.Column("cost_usd", sa.Double(), nullable=False),
        sa.Column("unpriced", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "user_id", "day", "agent"),
    )
    op.execute(f"""
        INSERT INTO run_totals
        SELECT tenant, user_id, end_day, agent,
            count(*) FILTER (WHERE state = {RUN_STATE_SUCCEEDED}),
            count(*) FILTER (WHERE state = {RUN_STATE_FAILED}),
            count(*) FILTER (WHERE state = {RUN_STATE_CANCELLED}),
            coalesce(sum(active_seconds), 0), coalesce(sum(cost_usd), 0), 0
        FROM runs WHERE end_day IS NOT NULL
        GROUP BY tenant, user_id, end_day, agent
    """)
    op.create_index("run_totals_by_day", "run_totals", ["tenant", "day"])
