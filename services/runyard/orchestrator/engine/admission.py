"""Decides whose run this replica starts next, and whose it refuses.

Three things are scarce: places among the active runs, the time to start one, and places in the queue. Anyone may fill
each of them, and on top of each some room is kept for senders that use little (see `fairness`).

It knows only how many runs each sender has. SQL picks the runs, and corrects the numbers at every count.
"""

import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from runyard.kit.errors import ResourceExhausted
from runyard.kit.settings.core import Limits
from runyard.kit.sql import Record
from runyard.orchestrator.engine.fairness import Group, Lines, Sender, Tally, kept_for
from runyard.orchestrator.engine.pace import Pace

# The room that is kept at each level: a share of a limit, and a number of starts.
KEPT_SHARE, KEPT_STARTS = 1 / 8, 8
MAX_RETRY_SECONDS = 30


class Admission:
    def __init__(self, limits: Limits, on_room: Callable[[], None]) -> None:
        self._limits, self._on_room = limits, on_room
        self._pace = Pace(on_room)
        self._lines = Lines()
        # Runs that are held or being claimed, and runs that are being accepted.
        self._active, self._arriving = Tally(), Tally()
        # Runs that wait for their conversation's turn. That may take days, so they count against their sender alone.
        self._behind: Counter[Sender] = Counter()
        # What has lined up since the last count began.
        self._lately_ready: Counter[Sender] = Counter()
        self._lately_under_way: Counter[Sender] = Counter()
        self.oldest_seconds, self.refused = 0.0, 0

    @property
    def queued(self) -> int:
        return self._lines.ready[()]

    @contextmanager
    def arrival(self, sender: Sender) -> Iterator[None]:
        """Holds a place in the queue while a run is being accepted. A sender who has none left is refused."""
        limit, uses = self._limits.queued_runs, (self._lines.ready, self._arriving)
        taken = self.queued + self._arriving[()] + self._behind[sender]
        if taken >= limit + kept_for(sender, math.ceil(limit * KEPT_SHARE), *uses):
            self.refused += 1
            # Spread out, or those who were refused together would come back together.
            wait = min(1 + self.oldest_seconds / 10, MAX_RETRY_SECONDS) * random.uniform(0.5, 1)
            message = f"the queue is full, and you have your share of it (limits.queued_runs); retry in {wait:.1f} s"
            raise ResourceExhausted("QUEUE_FULL", message, retry_after=wait)
        self._arriving.add(sender, 1)
        try:
            yield
        finally:
            self._arriving.add(sender, -1)

    def line_up(self, sender: Sender, *, under_way: bool) -> None:
        self._lines.add(sender, 1, under_way)
        self._lately_ready[sender] += 1
        self._lately_under_way[sender] += under_way
        self._on_room()

    def hold_behind(self, sender: Sender) -> None:
        self._behind[sender] += 1

    async def recount(self, count: Callable[[], Awaitable[Sequence[Record]]]) -> None:
        """The count may or may not have seen the runs that lined up meanwhile, so the larger number stands."""
        self._lately_ready.clear()
        self._lately_under_way.clear()
        rows = await count()
        lines = [row for row in rows if row.has_turn]
        self._lines.replace(
            self._lately_ready | Counter({Sender.of(row): row.runs for row in lines}),
            self._lately_under_way | Counter({Sender.of(row): row.under_way for row in lines}),
        )
        self._behind = Counter({Sender.of(row): row.runs for row in rows if not row.has_turn})
        # A takeover is promised within seconds, and runs that are under way are the first to get these tokens.
        self._pace.grant(sum(row.orphans for row in lines))
        self.oldest_seconds = max((row.seconds for row in lines), default=0.0)
        self._on_room()

    def _kept(self, group: Group, kept: int, *uses: Tally) -> float:
        """A run that is under way gets a little room even from a sender who has filled its own."""
        return kept_for(group, kept, *uses) + kept / 2 * (group in self._lines.under_way)

    def _has_room(self, group: Group) -> bool:
        limit, active = self._limits.active_runs, self._active
        excess, credit = active[()] - limit, self._pace.credit_needed(active[()])
        return (
            active[group[:1]] < (self._limits.active_runs_per_tenant or math.inf)
            and (excess < 0 or excess < self._kept(group, math.ceil(limit * KEPT_SHARE), active))
            and (not credit or credit <= self._kept(group, KEPT_STARTS, active, self._lines.ready))
        )

    def next_sender(self) -> Sender | None:
        """Whose run may start now."""
        return self._lines.first(self._has_room)

    def admit(self, sender: Sender) -> bool:
        """Gives the next sender a place, which it must `leave`. True if it is for a run that is under way."""
        self._pace.spend(self._active[()])
        self.enter(sender)
        return self._lines.take_turn(sender)

    def admit_at_once(self, sender: Sender) -> bool:
        """Gives a new run a place, if it would be the very next to get one."""
        if sender in self._lines.ready:
            return False
        self._lines.add(sender, 1)
        if is_next := self.next_sender() == sender:
            self.admit(sender)
        else:
            self._lines.add(sender, -1)
        return is_next

    def enter(self, sender: Sender) -> None:
        self._active.add(sender, 1)

    def leave(self, sender: Sender, runs: int = 1) -> None:
        self._active.add(sender, -runs)
        self._on_room()
