"""Totals of finished runs."""


def upgrade() -> None:
    pass
