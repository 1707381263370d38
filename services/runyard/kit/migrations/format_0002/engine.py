"""Waits in place of approvals."""


def upgrade() -> None:
    pass
