"""What runs are found and counted by. The indexer fills it in once the orchestrator has started."""

import sqlalchemy as sa
from alembic import op


def _partial_index(name: str, columns: list[str], where: str) -> None:
    op.create_index(name, "runs", columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def upgrade() -> None:
    op.add_column("runs", sa.Column("copied_from", sa.Text()))
    _partial_index("runs_apart", ["tenant", "copied_from"], "copied_from IS NOT NULL")
    op.drop_column("runs", "preview")
    op.drop_index("runs_by_agent", "runs")
    op.add_column("runs", sa.Column("indexed", sa.Integer(), nullable=False, server_default="0"))
    _partial_index("runs_unindexed", ["id"], "indexed < CASE WHEN ended_at IS NULL THEN 1 ELSE 2 END")
    op.create_table(
        "run_terms",
        sa.Column("term", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("run_id", sa.Text(), primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "run_texts",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("run_id", sa.Text(), nullable=False, unique=True),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("trigrams", sa.ARRAY(sa.Integer()).with_variant(sa.LargeBinary(), "sqlite")),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Each search reads all of the list of entries that are still to be merged, so that is kept short.
        op.execute("CREATE INDEX run_trigrams ON run_texts USING gin (trigrams) WITH (gin_pending_list_limit = 256)")
    else:
        op.execute("""
            CREATE VIRTUAL TABLE run_trigrams USING fts5(
                text, content=run_texts, content_rowid=number, tokenize='trigram case_sensitive 1',
                detail=none, columnsize=0
            )
        """)
    counts = ("succeeded", "failed", "cancelled", "unpriced", "rated_good", "rated_bad")
    op.create_table(
        "run_totals",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("tenant", "user_id", "day", "agent")),
        sa.Column("agent_version", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("reason", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in counts),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("active_seconds", "cost_usd")),
    )
