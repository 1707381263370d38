"""Every tool, by name."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress

from runyard.ext import Extension
from runyard.ext.extension import collect
from runyard.kit.errors import NotFound, StartupError, Unavailable, suggest
from runyard.kit.node import Lifecycle
from runyard.tool.entries import Entry, serves
from runyard.v1.tool_pb2 import ToolStatus

STATUS_SECONDS = 10
SET_UP_BY = {"web_search": "tools.web_search", "record_lookup": "tools.records"}


class Remote(ABC):
    """A server that describes its own tools, so they are known only while it is up."""

    origin: str

    def __init__(self, name: str, tenants: Sequence[str], lifecycle: Lifecycle) -> None:
        # A tool's name, or `NAME.*` for all the tools under it.
        self.name = name
        self.tenants = tenants
        self.entries: dict[str, Entry] = {}
        # Tools that the server offers but that cannot be used, and why.
        self.refused: dict[str, str] = {}
        # Empty while the server is up.
        self.problem = "it is still starting"
        self._lifecycle = lifecycle
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @abstractmethod
    async def maintain(self) -> None:
        """Keeps in touch with the server for ever, and calls `report` with what it finds."""

    def report(self, problem: str = "") -> None:
        self.problem = problem
        self._tried.set()

    def start(self) -> None:
        self._task = self._task or self._lifecycle.spawn(self.maintain())

    async def tried(self) -> None:
        self.start()
        await self._tried.wait()

    def covers(self, name: str) -> bool:
        return name.startswith(self.name[:-1]) if self.name.endswith("*") else name == self.name


class Registry:
    def __init__(self, groups: Iterable[tuple[str, Extension]], remotes: Sequence[Remote]) -> None:
        """Each group of tools comes with its origin."""
        self.remotes = remotes
        self._entries: dict[str, Entry] = {}
        groups = list(groups)
        collect("tool", (group for _, group in groups), lambda group: group.tools)
        faults = []
        for origin, group in groups:
            for tool in group.tools:
                try:
                    self._entries[tool.name] = Entry(tool, origin)
                except ValueError as error:
                    faults.append(f"tool {tool.name!r} of {group.name}: {error}")
        named = [(tool.name, group.name, None) for _, group in groups for tool in group.tools]
        for remote in remotes:
            faults += [
                f"tool {name!r} of {giver} clashes with {remote.name!r} of tools.{remote.origin}"
                for name, giver, owner in [*named, *((each.name, f"tools.{each.origin}", each) for each in remotes)]
                if remote.covers(name) and owner is not remote
            ]
        if faults:
            raise StartupError("; ".join(dict.fromkeys(faults)))

    def available(self, tenant: str) -> list[Entry]:
        """What can be called just now. It waits for no server."""
        remote = (entry for each in self.remotes if not each.problem for entry in each.entries.values())
        return [entry for entry in (*self._entries.values(), *remote) if serves(entry.tool.tenants, tenant)]

    async def find(self, name: str, tenant: str) -> Entry:
        entry = self._entries.get(name)
        if entry is None and (remote := await self._remote(name, tenant)):
            if name in remote.refused:
                raise Unavailable("TOOL_UNAVAILABLE", f"tool {name!r} cannot be used: {remote.refused[name]}")
            entry = remote.entries.get(name)
        if entry is None or not serves(entry.tool.tenants, tenant):
            hint = suggest(name, (entry.tool.name for entry in self.available(tenant)))
            if name in SET_UP_BY:
                hint = f"; set it up for this tenant under {SET_UP_BY[name]}"
            raise NotFound("TOOL_NOT_FOUND", f"no tool {name!r}{hint}")
        return entry

    async def expand(self, name: str, tenant: str) -> list[Entry]:
        """Like `find`, but also takes `NAME.*`."""
        if name.endswith(".*") and (remote := await self._remote(name, tenant)) and remote.name == name:
            return [entry for entry in remote.entries.values() if serves(entry.tool.tenants, tenant)]
        return [await self.find(name, tenant)]

    async def problems(self, tenant: str) -> list[ToolStatus]:
        """The servers that are down, and the tools that were refused."""
        remotes = [remote for remote in self.remotes if serves(remote.tenants, tenant)]
        with suppress(TimeoutError):
            async with asyncio.timeout(STATUS_SECONDS):
                await asyncio.gather(*(remote.tried() for remote in remotes))
        return [
            ToolStatus(name=name, origin=remote.origin, problem=problem)
            for remote in remotes
            for name, problem in ({remote.name: remote.problem} if remote.problem else remote.refused).items()
        ]

    async def _remote(self, name: str, tenant: str) -> Remote | None:
        remote = next((each for each in self.remotes if each.covers(name) and serves(each.tenants, tenant)), None)
        if remote:
            await remote.tried()
            if remote.problem:
                raise Unavailable("TOOL_UNAVAILABLE", f"tool {name!r} cannot be used: {remote.problem}")
        return remote
