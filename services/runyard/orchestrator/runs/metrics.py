"""The orchestrator's metrics."""

from collections.abc import Callable

from opentelemetry.metrics import Meter, Observation
from sqlalchemy import func, select

from runyard.kit.node import Lifecycle
from runyard.kit.sql import Database
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.engine.tables import waits
from runyard.orchestrator.engine.waits import OPEN
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL
from runyard.v1.run_pb2 import RUN_STATE_CANCELLED, RUN_STATE_FAILED, RUN_STATE_SUCCEEDED, Run

REFRESH_SECONDS = 15
DURATION_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
STATES = {RUN_STATE_SUCCEEDED: "succeeded", RUN_STATE_FAILED: "failed", RUN_STATE_CANCELLED: "cancelled"}

_PENDING = select(func.count()).where(OPEN, waits.c.kind == WAIT_KIND_APPROVAL)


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
        self._pending = 0
        # A series that starts at 0 lets a rate see its first rise.
        self.takeovers.add(0)
        for state in STATES.values():
            self._finished.add(0, {"state": state})

    def observe(self, scheduler: Scheduler, lifecycle: Lifecycle) -> None:
        def gauge(name: str, read: Callable[[], float], description: str, unit: str = "") -> None:
            self._meter.create_observable_gauge(name, [lambda _: [Observation(read())]], unit, description)

        admission = scheduler.admission
        gauge("runyard.runs.active", lambda: len(scheduler.held), "Runs that this replica holds")
        # These describe the whole database, so every replica reports the same.
        gauge("runyard.queue.length", lambda: admission.queued, "Runs that are ready and have no owner")
        gauge("runyard.queue.age", lambda: admission.oldest_seconds, "How long the oldest of them has been ready", "s")
        gauge("runyard.approvals.pending", lambda: self._pending, "Approvals that wait for a person")
        refused = [lambda _: [Observation(admission.refused)]]
        self._meter.create_observable_counter("runyard.runs.refused", refused, "", "Runs refused for a full queue")
        lifecycle.every(REFRESH_SECONDS, self._refresh)

    async def _refresh(self) -> None:
        [(self._pending,)] = await self._database.fetch(_PENDING)

    def finished(self, run: Run) -> None:
        self._finished.add(1, {"state": STATES[run.state]})
        self._duration.record(run.active_time.ToMicroseconds() / 1e6)
