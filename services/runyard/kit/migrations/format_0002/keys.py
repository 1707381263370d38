"""Data keys, and the secrets that they seal."""


def upgrade() -> None:
    pass
