"""The orchestrator's metrics."""

from collections.abc import Sized

from opentelemetry.metrics import Meter, Observation
from sqlalchemy import func, select

from runyard.kit.node import Lifecycle
from runyard.kit.sql import Database, now
from runyard.orchestrator.engine.leases import CLAIMABLE
from runyard.orchestrator.engine.tables import runs, waits
from runyard.orchestrator.engine.waits import OPEN
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL
from runyard.v1.run_pb2 import RUN_STATE_CANCELLED, RUN_STATE_FAILED, RUN_STATE_SUCCEEDED, Run

REFRESH_SECONDS = 15
DURATION_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
STATES = {RUN_STATE_SUCCEEDED: "succeeded", RUN_STATE_FAILED: "failed", RUN_STATE_CANCELLED: "cancelled"}

_PENDING = select(func.count()).where(OPEN, waits.c.kind == WAIT_KIND_APPROVAL).scalar_subquery()
_BACKLOG = select(func.count(), func.coalesce(now() - func.min(runs.c.due_at), 0), _PENDING).where(CLAIMABLE)


class Metrics:
    def __init__(self, meter: Meter, database: Database) -> None:
        self._meter, self._database = meter, database
        self.takeovers = meter.create_counter("runyard.takeovers", description="Runs taken from a silent owner")
        self._finished = meter.create_counter("runyard.runs.finished", description="Finished runs")
        self._duration = meter.create_histogram(
            "runyard.run.duration",
            "s",
            "A run's time, without waits",
            explicit_bucket_boundaries_advisory=DURATION_BUCKETS,
        )
        # These describe the whole database, so every replica reports the same.
        self._backlog = [0.0, 0.0, 0.0]
        self._gauge(0, "runyard.queue.length", "", "Runs that are ready and have no owner")
        self._gauge(1, "runyard.queue.age", "s", "How long the oldest of them has been ready")
        self._gauge(2, "runyard.approvals.pending", "", "Approvals that wait for a person")
        # A series that starts at 0 lets a rate see its first rise.
        self.takeovers.add(0)
        for state in STATES.values():
            self._finished.add(0, {"state": state})

    def _gauge(self, index: int, name: str, unit: str, description: str) -> None:
        self._meter.create_observable_gauge(name, [lambda _: [Observation(self._backlog[index])]], unit, description)

    def observe(self, held: Sized, lifecycle: Lifecycle) -> None:
        callback = [lambda _: [Observation(len(held))]]
        self._meter.create_observable_gauge("runyard.runs.active", callback, "", "Runs that this replica holds")
        lifecycle.every(REFRESH_SECONDS, self._refresh)

    async def _refresh(self) -> None:
        self._backlog = [float(value) for value in (await self._database.fetch(_BACKLOG))[0]]

    def finished(self, run: Run) -> None:
        self._finished.add(1, {"state": STATES[run.state]})
        self._duration.record(run.active_time.ToMicroseconds() / 1e6)
