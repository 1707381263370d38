"""The router's tables."""


def upgrade() -> None:
    pass
