"""Shares what a process has little of, such as threads and memory, so that one caller's work holds up no other's."""

import asyncio
import contextvars
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, Self, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

P = ParamSpec("P")
T = TypeVar("T")
# A tenant and a user.
Owner: TypeAlias = tuple[str, str]

# Whose work this task does. Each RPC and each run sets it, and the mesh's own work is nobody's.
working_for = contextvars.ContextVar[Owner]("working_for", default=("", ""))


class Share:
    """What one piece of work holds of a gate. Leaving its `with` block gives it back."""

    __slots__ = ("_gate", "_owner", "_weight")

    def __init__(self, gate: "Gate", owner: Owner) -> None:
        self._gate, self._owner, self._weight = gate, owner, 0

    def resize(self, weight: int) -> None:
        """It never waits, so it is for what is in use already."""
        change, self._weight = weight - self._weight, weight
        self._gate._count(self._owner, change)
        if change < 0:
            self._gate._admit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)


class Gate:
    """Lets work in while less than `capacity` is held, and first that of the tenant, then the user, who holds least.

    Room is kept beyond that, so that a newcomer need not wait for long work to end: `spare` for users who hold
    nothing, and as much again for tenants who hold nothing. Work never waits for a gate of which it has a share.
    """

    def __init__(self, capacity: int, spare: int = 1) -> None:
        self._capacity, self._spare = capacity, spare
        self._total = 0
        self._held: Counter[Owner | str] = Counter()
        self._waiting: dict[Owner, deque[tuple[asyncio.Future[None], Share, int]]] = {}

    async def enter(self, weight: int = 1) -> Share:
        """Usage: `with await gate.enter(weight):`. Weightless work does not wait."""
        owner = working_for.get()
        share = Share(self, owner)
        # Whoever waits has no room, so this overtakes only those who hold more.
        if not weight or self._has_room(owner):
            share.resize(weight)
            return share
        admitted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append((admitted, share, weight))
        try:
            await admitted
        except BaseException:
            share.resize(0)
            raise
        return share

    def _has_room(self, owner: Owner) -> bool:
        spares = (not self._held[owner]) + (not self._held[owner[0]])
        return self._total < self._capacity + spares * self._spare

    def _count(self, owner: Owner, change: int) -> None:
        """What a user or a tenant holds past its own limit does not count against the room that is kept for others."""
        for holder, limit in ((owner, self._capacity), (owner[0], self._capacity + self._spare)):
            before = self._held.pop(holder, 0)
            if after := before + change:
                self._held[holder] = after
            change = min(after, limit) - min(before, limit)
        self._total += change

    def _admit(self) -> None:
        while with_room := list(filter(self._has_room, self._waiting)):
            owner = min(with_room, key=lambda each: (self._held[each[0]], self._held[each]))
            queue = self._waiting.pop(owner)
            admitted, share, weight = queue.popleft()
            if queue:  # It goes to the back, so that equals take turns.
                self._waiting[owner] = queue
            if not admitted.cancelled():
                share.resize(weight)
                admitted.set_result(None)


class Threads:
    """`count` threads that callers share, and twice `spare` more for newcomers."""

    def __init__(self, count: int, name: str, spare: int = 1) -> None:
        self._gate, self._pool = Gate(count, spare), ThreadPoolExecutor(count + 2 * spare, name)

    async def run(self, work: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        share, context = await self._gate.enter(), contextvars.copy_context()
        running = asyncio.wrap_future(self._pool.submit(lambda: context.run(work, *arguments, **keywords)))
        # A thread cannot be stopped, so it stays taken even if this caller leaves.
        running.add_done_callback(lambda _: share.resize(0))
        return await asyncio.shield(running)


_for_python: WeakKeyDictionary[asyncio.AbstractEventLoop, Threads] = WeakKeyDictionary()


async def offload(work: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """For computing that grows with what a caller sent. What takes seconds belongs in `Children`.

    One thread is enough, since more would only take the interpreter's lock from the event loop more often.
    """
    if (loop := asyncio.get_running_loop()) not in _for_python:
        _for_python[loop] = Threads(1, "offload")
    return await _for_python[loop].run(work, *arguments, **keywords)
