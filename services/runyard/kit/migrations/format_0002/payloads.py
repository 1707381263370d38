"""Payloads, and the turns that refer to them."""


def upgrade() -> None:
    pass
