"""Time in which the database could not be written is Runyard's own outage, and does not count as the run's."""

import time


class Stalls:
    def __init__(self, lease_seconds: float) -> None:
        # A lease is renewed six times within its length, so this much silence means that a write was held up.
        self._silence = lease_seconds / 2
        self._written_at = self._counted_to = time.monotonic()
        # Not yet in the log.
        self.seconds = 0.0

    def _count(self) -> None:
        moment = time.monotonic()
        if moment - self._written_at > self._silence:
            self.seconds += moment - self._counted_to
            self._counted_to = moment

    def written(self) -> None:
        self._count()
        self._written_at = self._counted_to = time.monotonic()

    def take(self) -> float:
        """It includes a stall that still lasts, since this entry may be the last before the run changes hands."""
        self._count()
        seconds, self.seconds = self.seconds, 0.0
        return seconds
