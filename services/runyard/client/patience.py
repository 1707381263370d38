"""How long to go on trying."""

import random
import time


class Patience:
    """It counts from the first failure of an outage."""

    # An attempt that lasted this long had reached the server, as a watch of a waiting run does in silence.
    RECOVERED_SECONDS = 30

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._first = self._last = -float("inf")

    def renew(self, seconds: float) -> None:
        """The server has been heard from, so the next failure begins a new outage."""
        self._seconds, self._last = seconds, -float("inf")

    def delay(self, asked: float | None = None) -> float | None:
        """The pause before the next attempt, which the server may have asked for. None if there is to be none."""
        now = time.monotonic()
        if now - self._last > self.RECOVERED_SECONDS:
            self._first = now
        failing = now - self._first
        delay = min(1, 0.1 + failing) * random.uniform(0.5, 1) if asked is None else asked + random.uniform(0, 0.1)
        if failing + delay > self._seconds:
            return None
        self._last = now + delay
        return delay
