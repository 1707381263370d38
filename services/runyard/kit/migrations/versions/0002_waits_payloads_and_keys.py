"""Waits, payloads and data keys."""

from runyard.kit.migrations.format_0002 import (
    cases,
    credentials,
    deletions,
    engine,
    finding,
    keys,
    lineage,
    payloads,
    retrieval,
    router,
)

revision = "0002"
down_revision = "0001"
# Release 0.1.0 cannot run beside this format.
oldest_reader = "0002"


def upgrade() -> None:
    for part in (
        lineage,
        keys,
        payloads,
        engine,
        finding,
        credentials,
        router,
        retrieval,
        deletions,
        cases,
    ):
        part.upgrade()
