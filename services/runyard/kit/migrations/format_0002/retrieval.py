"""The retrieval service's tables."""


def upgrade() -> None:
    pass
