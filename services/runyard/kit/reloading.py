"""Lets a service take up new settings while it serves.

A service says once how its servicer is built from the settings, and each build is a generation. A call ends on the
generation that it began with. A part that no generation uses any longer is closed.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from runyard.kit.node import Change, Lifecycle
from runyard.kit.settings import Settings

# The bus's topic for "a process has new settings, so ask again what it offers".
RELOADED = "reloaded"


class Closable(Protocol):
    async def aclose(self) -> None: ...


P = TypeVar("P", bound=Closable)
T = TypeVar("T")


@dataclass(eq=False)
class _Part:
    value: Closable
    made_from: object
    generations: int = 0


class Generation:
    """A servicer, and those of its parts that hold connections or processes."""

    servicer: object = None

    def __init__(self, service: "Reloadable") -> None:
        self._service = service
        self._parts: list[_Part] = []
        # The service itself is one, until it switches to another generation.
        self._users = 1

    def part(self, made_from: object, make: Callable[[], P]) -> P:
        """The open part that was `made_from` something equal, or else a new one."""
        part = next((part for part in self._service.parts if part.made_from == made_from), None)
        if part is None:
            self._service.parts.append(part := _Part(make(), made_from))
        part.generations += 1
        self._parts.append(part)
        return cast(P, part.value)

    def __enter__(self) -> object:
        """Gives the servicer, for one call."""
        self.hold()
        _in_use.set(self)
        return self.servicer

    def __exit__(self, *_: object) -> None:
        self.release()

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self.servicer = None
            for part in self._parts:
                part.generations -= 1
                if not part.generations:
                    self._service.close(part)


_in_use: ContextVar[Generation | None] = ContextVar("generation", default=None)
# Raises StartupError if the settings are at fault.
Build: TypeAlias = Callable[[Settings, Generation], Awaitable[object]]


def outliving(work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """For a task that may go on after its call: what the call began with stays open until this work ends too."""
    if (generation := _in_use.get()) is None:
        return work
    generation.hold()

    async def holding() -> T:
        _in_use.set(generation)
        try:
            return await work
        finally:
            generation.release()

    return holding()


class Reloadable:
    """Stands in for a servicer. Each RPC goes to the `current` generation's."""

    current: Generation

    def __init__(self, build: Build, lifecycle: Lifecycle) -> None:
        self._build, self._lifecycle = build, lifecycle
        self.parts: list[_Part] = []
        self._closing: set[asyncio.Task[None]] = set()

    async def generation(self, settings: Settings) -> Generation:
        generation = Generation(self)
        try:
            generation.servicer = await self._build(settings, generation)
        except BaseException:
            generation.release()
            raise
        return generation

    async def prepare(self, settings: Settings) -> Change:
        generation = await self.generation(settings)
        return Change(partial(self._switch, generation), generation.release)

    def _switch(self, generation: Generation) -> None:
        last, self.current = self.current, generation
        last.release()

    def close(self, part: _Part) -> None:
        if part in self.parts:
            self.parts.remove(part)
            self._closing.add(task := self._lifecycle.spawn(part.value.aclose()))
            task.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        for part in list(self.parts):
            self.close(part)
        await asyncio.gather(*self._closing, return_exceptions=True)


@asynccontextmanager
async def reloadable(build: Build, settings: Settings, lifecycle: Lifecycle) -> AsyncIterator[Reloadable]:
    service = Reloadable(build, lifecycle)
    try:
        service.current = await service.generation(settings)
        lifecycle.on_reload.append(service.prepare)
        yield service
    finally:
        await service.aclose()
