"""Every tool, by name."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from runyard.ext import Extension
from runyard.ext.text import suggest
from runyard.kit.errors import NotFound, StartupError, Unavailable
from runyard.kit.identity import serves
from runyard.kit.node import Node
from runyard.tool.entries import Entry
from runyard.tool.grpc import GrpcRemote
from runyard.tool.http import HttpRemote
from runyard.tool.mcp import McpRemote
from runyard.tool.remote import Remote
from runyard.v1.tool_pb2 import ToolStatus

STATUS_SECONDS = 10
# A server is asked again for a tool that it did not list, unless its list is newer than this.
FRESH_SECONDS = 1
SET_UP_BY = {"web_search": "tools.web_search", "record_lookup": "tools.records"}


def _server_of(name: str) -> str:
    return f"{name.partition('.')[0]}.*" if "." in name else ""


class Registry:
    def __init__(self, node: Node, builtins: Extension) -> None:
        """Raises StartupError, which names every tool that is at fault."""
        self._local: dict[str, Entry] = {}
        self._remotes: dict[str, Remote] = {}
        names: list[tuple[str, str]] = []
        faults = []
        for extension in (builtins, *node.extensions):
            for tool in extension.tools:
                names.append((tool.name, extension.name))
                try:
                    self._local[tool.name] = Entry(tool, "builtin" if extension is builtins else "extension")
                except ValueError as error:
                    faults.append(f"tool {tool.name!r} of {extension.name}: {error}")
        for kind in (HttpRemote, GrpcRemote, McpRemote):
            for index, settings in enumerate(getattr(node.settings.tools, kind.origin)):
                try:
                    remote = kind(node, settings)
                except ValueError as error:
                    faults.append(f"tool {settings.name!r} of tools.{kind.origin}: {error}")
                else:
                    self._remotes[remote.name] = remote
                    names.append((remote.name, f"tools.{kind.origin}.{index}"))
        givers: dict[str, str] = {}
        # Whole servers come first, since they take every name under theirs.
        for name, giver in sorted(names, key=lambda pair: not pair[0].endswith("*")):
            if first := givers.get(name) or givers.get(_server_of(name)):
                faults.append(f"tool {name!r} is defined by both {first} and {giver}")
            givers[name] = giver
        if faults:
            raise StartupError("; ".join(faults))

    def available(self, tenant: str) -> list[Entry]:
        """What can be called just now. It waits for no server."""
        remote = (entry for each in self._remotes.values() for entry in each.entries.values())
        return [entry for entry in (*self._local.values(), *remote) if serves(entry.tool.tenants, tenant)]

    async def find(self, name: str, tenant: str) -> Entry:
        entry = self._local.get(name)
        if entry is None and (remote := await self._remote(name, tenant)):
            if name in remote.refused and name not in remote.absent:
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
        if name == _server_of(name) and (remote := await self._remote(name, tenant)):
            return [entry for entry in remote.entries.values() if serves(entry.tool.tenants, tenant)]
        return [await self.find(name, tenant)]

    async def problems(self, tenant: str, names: Sequence[str]) -> dict[str, ToolStatus]:
        """Checks the servers of these tools, or all, and gives those that are down and the tools that were refused."""
        wanted = {*names, *map(_server_of, names)} or self._remotes
        remotes = [each for each in self._remotes.values() if each.name in wanted and serves(each.tenants, tenant)]
        slow = set(remotes)

        async def check(remote: Remote) -> None:
            await remote.check()
            slow.remove(remote)

        with suppress(TimeoutError):
            async with asyncio.timeout(STATUS_SECONDS):
                await asyncio.gather(*map(check, remotes))
        found = {}
        for remote in remotes:
            trouble = f"It gave no answer within {STATUS_SECONDS} s." if remote in slow else remote.problem
            for name, problem in ({remote.name: trouble} if trouble else remote.refused).items():
                found[name] = ToolStatus(name=name, origin=remote.origin, problem=problem)
        return found

    async def aclose(self) -> None:
        await asyncio.gather(*(remote.aclose() for remote in self._remotes.values()))

    async def _remote(self, name: str, tenant: str) -> Remote | None:
        remote = self._remotes.get(name) or self._remotes.get(_server_of(name))
        if remote is None or not serves(remote.tenants, tenant):
            return None
        unlisted = name != remote.name and name not in remote.entries
        if not remote.entries or (unlisted and time.monotonic() > remote.checked_at + FRESH_SECONDS):
            await remote.check()
            if remote.problem:
                raise Unavailable("TOOL_UNAVAILABLE", f"tool {name!r} cannot be used: {remote.problem}")
        return remote
