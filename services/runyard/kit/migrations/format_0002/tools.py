"""The tool service's tables."""


def upgrade() -> None:
    pass
