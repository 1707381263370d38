"""How senders share what is scarce: room is kept for those who use little, and those who wait take turns.

A sender is a tenant, the credential's holder within it, and the user that the credential acts for. Each of the three
levels is shared out on its own, so nobody gains by spreading runs over many users.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from runyard.kit.sql import Record

# A sender, or all those who begin alike. The empty group is everybody.
Group: TypeAlias = tuple[str, ...]

# In turns. Being finite, it keeps nobody waiting for ever.
HEAD_START = 5000


class Sender(NamedTuple):
    tenant: str
    started_by: str
    user_id: str

    @classmethod
    def of(cls, row: Record) -> "Sender":
        return cls(row.tenant, row.started_by, row.user_id)


LEVELS = range(1, len(Sender._fields) + 1)


class Tally(Counter[Group]):
    """A number of runs for each sender, and for each group around it."""

    def add(self, sender: Sender, runs: int) -> None:
        for level in (0, *LEVELS):
            group = sender[:level]
            self[group] += runs
            if not self[group]:
                del self[group]


def kept_for(group: Group, kept: int, *uses: Tally) -> int:
    """How far past a limit a sender may go: at each level, what it leaves unused of the room that is `kept` there.

    That is nothing for whoever has filled the limit, and most for a tenant with no runs. Each run that a newcomer
    adds also lowers its own ceiling, so it leaves room for the next newcomer. A group gets the most of any member.
    """
    room = kept * (len(LEVELS) - len(group))
    for level in range(1, len(group) + 1):
        room += max(0, kept - sum([use.get(group[:level], 0) for use in uses]))
    return room


class Lines:
    """How many runs each sender has ready, and whose turn it is.

    At each level, a member that has only just begun to wait goes first, then one with a run that is already under way,
    and otherwise the one whose last turn is longest ago.
    """

    def __init__(self) -> None:
        self.ready = Tally()
        # Those of them that have been answered, have slept, or have lost their owner.
        self.under_way = Tally()
        self._turn = 0
        # For each group that waits, the last turn of each member that waits.
        self._last_turns: dict[Group, dict[Group, int]] = {}

    def add(self, sender: Sender, ready: int, under_way: int = 0) -> None:
        """The numbers may be negative."""
        self.ready.add(sender, ready)
        self.under_way.add(sender, under_way)
        for level in LEVELS:
            group, member = sender[: level - 1], sender[:level]
            members = self._last_turns.setdefault(group, {})
            if self.ready[member]:
                members.setdefault(member, self._turn - 2 * HEAD_START)
            else:
                members.pop(member, None)
            if not members:
                del self._last_turns[group]

    def replace(self, ready: Counter[Sender], under_way: Counter[Sender]) -> None:
        """Those who still wait keep their turn."""
        gone = [Sender(*group) for group in self.ready if len(group) == len(LEVELS) and group not in ready]
        for sender in (*ready, *gone):
            change = ready[sender] - self.ready[sender], under_way[sender] - self.under_way[sender]
            if any(change):
                self.add(sender, *change)

    def first(self, has_room: Callable[[Group], bool], within: Group = ()) -> Sender | None:
        """Whose turn it is, among those that have room."""
        if len(within) == len(LEVELS):
            return Sender(*within)
        members, under_way = self._last_turns.get(within, {}), self.under_way
        for member in sorted(members, key=lambda each: members[each] - HEAD_START * (each in under_way)):
            if has_room(member) and (sender := self.first(has_room, member)):
                return sender
        return None

    def take_turn(self, sender: Sender) -> bool:
        """Takes one of its runs out of the line. True if that is one under way."""
        self._turn += 1
        for level in LEVELS:
            self._last_turns[sender[: level - 1]][sender[:level]] = self._turn
        under_way = sender in self.under_way
        self.add(sender, -1, -under_way)
        return under_way
