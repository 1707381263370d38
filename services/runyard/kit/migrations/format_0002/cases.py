"""Rollouts, cases and tests."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    op.add_column("agents", sa.Column("stable_version", sa.Integer))
    op.add_column("agents", sa.Column("percent", sa.Integer))

    op.create_table(
        "cases",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("test_id", sa.Text, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("brief", sa.LargeBinary, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_index("cases_by_test", "cases", ["tenant", "test_id", "agent", "id"])
    op.create_index("cases_by_user", "cases", ["tenant", "user_id"])

    op.create_table(
        "tests",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("request_key", sa.Text, unique=True),
        sa.Column("request_hash", sa.Text, nullable=False),
        sa.Column("brief", sa.LargeBinary, nullable=False),
        sa.Column("spec", sa.LargeBinary, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("due_at", sa.Double),
    )
    op.create_index("ix_tests_due_at", "tests", ["due_at"])
    op.create_index("tests_by_tenant", "tests", ["tenant", "id"])
    op.create_index("tests_by_user", "tests", ["tenant", "user_id", "id"])
    op.create_index("tests_by_agent", "tests", ["tenant", "agent", "id"])

    op.create_table(
        "trials",
        sa.Column("case_id", sa.Text, primary_key=True),
        sa.Column("of_baseline", sa.Boolean, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("test_id", sa.Text, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_index("ix_trials_test_id", "trials", ["test_id"])
