"""How many runs this process has the CPU for.

Most runs only wait for a model, and a thousand cost little. But once the CPU is the limit, each further run only
slows the others, and the calls that accept new ones. Those are better left in the queue.
"""

import asyncio
import time
from collections.abc import Callable

# So many may always be active, however slow the machine is.
ALWAYS_AFFORDABLE = 48
TICK_SECONDS = 0.02
# A timer that fires later than this shows that the event loop is saturated.
MAX_LAG_SECONDS = 0.01
GROWTH_PER_TICK = 16


class Pace:
    def __init__(self, active: Callable[[], int], on_change: Callable[[], None]) -> None:
        self._active, self._on_change = active, on_change
        self._due: float | None = None
        self.affordable = ALWAYS_AFFORDABLE

    def watch(self) -> None:
        """Call it as a run starts. With few runs there is no timer."""
        if self._due is None and self._active() > ALWAYS_AFFORDABLE // 2:
            self._due = time.monotonic() + TICK_SECONDS
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        lagging = time.monotonic() - (self._due or 0) > MAX_LAG_SECONDS
        self.affordable = max(ALWAYS_AFFORDABLE, 0 if lagging else self._active() + GROWTH_PER_TICK)
        self._due = None
        self._on_change()
        self.watch()
