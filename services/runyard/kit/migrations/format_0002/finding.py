"""What runs are found and counted by."""

import sqlalchemy as sa
from alembic import op


def _partial_index(name: str, columns: list[str], where: str) -> None:
    op.create_index(name, "runs", columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def upgrade() -> None:
    op.add_column("runs", sa.Column("copied_from", sa.Text()))
    _partial_index("runs_apart", ["tenant", "copied_from"], "copied_from IS NOT NULL")
