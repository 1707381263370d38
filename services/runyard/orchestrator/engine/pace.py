"""How fast this process has the time to start runs.

Most runs only wait for a model, and a thousand cost little. But once the event loop is never idle, each further run
only slows the others. So a start costs a token, and a token is earned each time that the loop is found idle.
"""

import asyncio
import math
import time
from collections.abc import Callable

# So many runs may be active without a token. They keep a core busy, and still leave a newcomer its first token in time.
ALWAYS_AFFORDABLE = 10
MOST_TOKENS = 32
LOOK_SECONDS = 0.005
# The loop is idle if it makes this many turns within this time. Its share of the CPU would be no sign, since it may
# be waiting for a core or for the interpreter's lock.
IDLE_TURNS, IDLE_SECONDS = 3, 0.0003
# With no token left, newcomers start on credit. Their debt shrinks however busy the loop is.
FORGIVEN_PER_SECOND = 10


class Pace:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._tokens, self._debt, self._looking = MOST_TOKENS, 0.0, False
        self._paused_at = 0.0

    def credit_needed(self, active: int) -> int:
        """For one more run, beside this many."""
        return 0 if active < ALWAYS_AFFORDABLE or self._tokens else math.ceil(self._debt) + 1

    def grant(self, tokens: int) -> None:
        """Makes sure of this many, however busy the loop is."""
        self._tokens = max(self._tokens, tokens)

    def spend(self, active: int) -> None:
        if active < ALWAYS_AFFORDABLE:
            return
        if self._tokens:
            self._tokens -= 1
        else:
            self._debt += 1
        self._look_later()

    def _look_later(self) -> None:
        if not self._looking and (self._debt or self._tokens < MOST_TOKENS):
            self._looking, self._paused_at = True, time.monotonic()
            asyncio.get_running_loop().call_later(LOOK_SECONDS, lambda: self._look(time.monotonic(), IDLE_TURNS))

    def _look(self, since: float, turns_left: int) -> None:
        if turns_left:
            asyncio.get_running_loop().call_soon(self._look, since, turns_left - 1)
            return
        needed, moment = self.credit_needed(ALWAYS_AFFORDABLE), time.monotonic()
        if self._tokens < MOST_TOKENS and moment - since < IDLE_SECONDS:
            self._tokens += 1
        self._debt = max(0, self._debt - FORGIVEN_PER_SECOND * (moment - self._paused_at))
        self._looking = False
        if self.credit_needed(ALWAYS_AFFORDABLE) < needed:
            self._on_change()
        self._look_later()
