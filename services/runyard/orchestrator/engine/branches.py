"""A run's parallel branches. The engine counts them, to know when all of them wait."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from runyard.ext import RunFailed

T = TypeVar("T")


class Abandoned(RunFailed):
    """Ends a branch that waits, once a branch beside it has failed."""


@dataclass(slots=True)
class Fork:
    """One `gather`."""

    outer: "Fork | None"
    failed: bool = False

    @property
    def doomed(self) -> bool:
        """What its branches give will never be used."""
        return self.failed or (self.outer is not None and self.outer.doomed)


current_fork: ContextVar[Fork | None] = ContextVar("fork", default=None)


def in_doomed_branch() -> bool:
    return (fork := current_fork.get()) is not None and fork.doomed


class Branches:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.count = 1
        self._on_change = on_change
        self._standing_by: dict[str, list[asyncio.Future[None]]] = {}

    async def stand_by(self, key: str) -> None:
        """Waits for another branch to `release` the key. Meanwhile this one does not keep the run from parking."""
        released = asyncio.Future[None]()
        self._standing_by.setdefault(key, []).append(released)
        self.count -= 1
        self._on_change()
        try:
            await released
        finally:
            self.count += released.cancelled()

    def release(self, key: str) -> None:
        """They count again at once, or the run could park before they have woken."""
        for released in self._standing_by.pop(key, ()):
            if not released.done():
                released.set_result(None)
                self.count += 1

    async def gather(self, *branches: Coroutine[Any, Any, T]) -> list[T]:
        if len(branches) < 2:
            return [await branch for branch in branches]
        fork, unfinished = Fork(current_fork.get()), len(branches)
        self.count += unfinished - 1

        def finished(task: asyncio.Task[T]) -> None:
            nonlocal unfinished
            unfinished -= 1
            fork.failed |= not task.cancelled() and task.exception() is not None
            # The last branch to end hands its place back to the caller.
            if unfinished:
                self.count -= 1
                self._on_change()

        outer = current_fork.set(fork)
        tasks = [asyncio.create_task(branch) for branch in branches]
        current_fork.reset(outer)
        for task in tasks:
            task.add_done_callback(finished)
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception) and not isinstance(outcome, Abandoned):
                raise outcome
        return [task.result() for task in tasks]
