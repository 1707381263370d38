"""Data keys, the secrets of triggers, and what a firing needs to know of its cause."""

import sqlalchemy as sa
from alembic import op

from runyard.kit.sealing.cipher import NO_KEY, owner_digest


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
    op.add_column("trigger_firings", sa.Column("due_at", sa.Double()))
    op.add_column("trigger_firings", sa.Column("fired_by", sa.Text()))
    _hand_over_trigger_secrets()


def _hand_over_trigger_secrets() -> None:
    """The mesh secret may not be at hand. The first process that has it retires `NO_KEY`, and so seals these."""
    connection = op.get_bind()
    op.add_column("triggers", sa.Column("sealed_secret", sa.LargeBinary()))
    rows = connection.execute(sa.text("SELECT id, tenant, name, secret FROM triggers WHERE secret IS NOT NULL")).all()
    for row in rows:
        value = NO_KEY + owner_digest(["trigger", row.tenant, row.name]) + row.secret.encode()
        connection.execute(sa.text("UPDATE triggers SET sealed_secret = :v WHERE id = :id"), {"v": value, "id": row.id})
    if rows:
        connection.execute(sa.text("INSERT INTO data_keys VALUES (0, :id, :wraps)"), {"id": NO_KEY, "wraps": b""})
    op.drop_column("triggers", "secret")
