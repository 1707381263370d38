"""The first release's schema."""

import importlib
import importlib.util

from alembic import op

from runyard.kit.sql import metadata

revision = "0001"
down_revision = None


def upgrade() -> None:
    for name in (
        "kit",
        "orchestrator",
        "orchestrator.agents",
        "orchestrator.admin",
        "router",
        "tool",
        "retrieval",
        "memory",
    ):
        try:
            importlib.import_module(f"runyard.{name}.tables")
        except ModuleNotFoundError:
            continue
    metadata.create_all(op.get_bind())
