"""How much each tool is used. Counts gather in memory, so that a read touches no table."""

from collections import Counter
from contextlib import suppress

from opentelemetry.metrics import Meter
from sqlalchemy import select

from runyard.kit.errors import Outage
from runyard.kit.node import Lifecycle
from runyard.kit.sql import Database, upsert
from runyard.tool.tables import tool_use

FLUSH_SECONDS = 10
DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 180)

_insert = upsert(tool_use)
_ADD = _insert.on_conflict_do_update(
    index_elements=tool_use.primary_key,
    set_={name: tool_use.c[name] + _insert.excluded[name] for name in ("calls", "errors")},
)


class Usage:
    def __init__(self, database: Database, meter: Meter, lifecycle: Lifecycle) -> None:
        self._database = database
        self._unsaved: dict[tuple[str, str], Counter[str]] = {}
        self._duration = meter.create_histogram(
            "runyard.tool.duration",
            "s",
            "Tool calls, by tool and outcome.",
            explicit_bucket_boundaries_advisory=DURATION_BUCKETS,
        )
        lifecycle.every(FLUSH_SECONDS, self.flush)

    def count(self, tenant: str, tool: str, outcome: str, seconds: float) -> None:
        counts = self._unsaved.setdefault((tenant, tool), Counter())
        counts["calls"] += 1
        counts["errors"] += outcome in ("failed", "unknown")
        self._duration.record(seconds, {"tool": tool, "outcome": outcome})

    async def flush(self) -> None:
        """The counts are for people to look at, so a crash or an outage may lose the last few."""
        unsaved, self._unsaved = self._unsaved, {}
        # In order, so that two replicas never deadlock.
        rows = [{"tenant": tenant, "tool": tool, **counts} for (tenant, tool), counts in sorted(unsaved.items())]
        if rows:
            with suppress(Outage):
                await self._database.transact(lambda connection: connection.execute(_ADD, rows).close())

    async def totals(self, tenant: str) -> dict[str, tuple[int, int]]:
        """Calls and errors, by tool."""
        await self.flush()
        rows = await self._database.fetch(select(tool_use).where(tool_use.c.tenant == tenant))
        return {row.tool: (row.calls, row.errors) for row in rows}
