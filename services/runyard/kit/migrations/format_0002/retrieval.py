"""How each document was read."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    op.add_column("documents", sa.Column("reading", sa.Text(), nullable=False, server_default=""))
