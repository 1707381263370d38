"""What the database says of itself: who may read it, and whether it was restored."""

import sqlalchemy as sa
from alembic import op

from runyard.kit.errors import StartupError

TABLES_OF_0001 = (
    *("runs", "run_log", "approvals", "pending_turns", "webhook_deliveries", "erasures"),
    *("agents", "agent_versions", "triggers", "trigger_firings", "api_keys", "first_issuers"),
    *("collections", "documents", "chunks", "loose_revisions", "vector_indexes", "usage_totals", "quota_holds"),
    *("tool_calls", "tasks", "tool_use", "conversations", "turns", "memories", "audit_log"),
)
# Format 0001 kept no lineage. But Runyard makes a table's key before its rows, and a dump after them or with them.
LOADED_FROM_A_DUMP = """
    SELECT EXISTS (
        SELECT FROM pg_constraint AS key, (
            SELECT tableoid, xmin FROM runs WHERE ended_at IS NULL UNION ALL SELECT tableoid, xmin FROM triggers
        ) AS stored (owner, written)
        WHERE key.conrelid = stored.owner AND key.contype = 'p' AND age(stored.written) >= age(key.xmin)
    )
"""


def upgrade() -> None:
    """Comes first, while the rows are still as release 0.1.0 or a restore wrote them."""
    connection, restored = op.get_bind(), False
    if connection.dialect.name == "postgresql":
        # Release 0.1.0 may still be serving, and what it wrote to a table that is already converted would be lost.
        op.execute(f"LOCK TABLE {', '.join(TABLES_OF_0001)} IN ACCESS EXCLUSIVE MODE")
        if not all(sa.inspect(connection).get_pk_constraint(name)["constrained_columns"] for name in TABLES_OF_0001):
            raise StartupError("the database is being restored, or its restore was cut short")
        restored = connection.scalar(sa.text(LOADED_FROM_A_DUMP))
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
    op.bulk_insert(lineage, [{"id": 1, "origin": "a dump" if restored else None}])
    op.create_table(
        "write_probes",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("filler", sa.LargeBinary(), nullable=False),
    )
