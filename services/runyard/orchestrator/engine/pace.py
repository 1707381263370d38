"""How many runs this process has the CPU for.

Most runs only wait for a model, and a thousand cost little. But once the CPU is the limit, each further run only
slows the others, and the calls that accept new ones. Those are better left in the queue.
"""

import asyncio
import time
from collections.abc import Callable

# So many may always be active, however slow the machine is.
ALWAYS_AFFORDABLE = 64
TICK_SECONDS = 0.1
# Of the event loop's thread, which gets little more when saturated: other threads need the interpreter's lock too.
# Late timers would be no sign, since gRPC hands over its backlog in small pieces.
MAX_BUSY_SHARE = 0.7
GROWTH_PER_TICK = 16


class Pace:
    def __init__(self, active: Callable[[], int], on_change: Callable[[], None]) -> None:
        self._active, self._on_change = active, on_change
        self._watching = False
        self._busy_share = 0.0
        self.affordable = ALWAYS_AFFORDABLE

    def watch(self) -> None:
        """Call it as a run starts. With few runs there is no timer."""
        if not self._watching and self._active() > ALWAYS_AFFORDABLE // 2:
            self._watching = True
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, time.monotonic(), time.thread_time())

    def _tick(self, since: float, cpu_before: float) -> None:
        latest = (time.thread_time() - cpu_before) / (time.monotonic() - since)
        # Smoothed, so that a pause for the disk is not taken for spare time.
        self._busy_share = 0.7 * self._busy_share + 0.3 * latest
        grown = self._active() + GROWTH_PER_TICK if self._busy_share < MAX_BUSY_SHARE else 0
        self.affordable, self._watching = max(ALWAYS_AFFORDABLE, grown), False
        self._on_change()
        self.watch()
