"""Time in which the database could not be written is Runyard's own outage, and does not count as the run's."""

import time


class Stalls:
    def __init__(self, lease_seconds: float) -> None:
        # A lease is renewed six times within its length, so this much silence means that a write was held up.
        self._silence = lease_seconds / 2
        self._written_at = time.monotonic()
        # Not yet in the log.
        self.seconds = 0.0

    def written(self) -> None:
        moment = time.monotonic()
        if moment - self._written_at > self._silence:
            self.seconds += moment - self._written_at
        self._written_at = moment

    def take(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return seconds
