"""Every tool, by name."""

import asyncio
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from runyard.ext import Extension
from runyard.ext.text import suggest
from runyard.kit.errors import NotFound, StartupError, Unavailable
from runyard.kit.identity import Caller, serves
from runyard.kit.reloading import Generation
from runyard.kit.settings.tool import RemoteTools, Tools
from runyard.tool.entries import Entry
from runyard.tool.grpc import GrpcRemote
from runyard.tool.mcp.remote import McpRemote
from runyard.tool.remote import Remote, Surroundings, Toolset
from runyard.tool.rest.openapi import OpenApiRemote
from runyard.tool.rest.remote import HttpRemote
from runyard.tool.stand_ins import CALL, LIST, stand_in
from runyard.v1.tool_pb2 import CallToolRequest, ToolStatus

GLOB = re.compile(r"[*?[]")
STATUS_SECONDS = 10
# A server is asked again for a tool that it did not list, unless its list is newer than this.
FRESH_SECONDS = 1
SET_UP_BY = {"web_search": "tools.web_search", "record_lookup": "tools.records"}


def _server_of(name: str) -> str:
    return f"{name.partition('.')[0]}.*" if "." in name else ""


def _made_from(settings: RemoteTools, surroundings: Surroundings) -> object:
    """While this stays the same through a reload, a server's connections and its process are kept."""
    files = [value.stat() for _, value in settings if isinstance(value, Path) and value.is_file()]
    # A tool's own setting overrides its server's even where it is the default, so it matters which were written.
    written = settings.model_dump(exclude_unset=True)
    credential = surroundings.credentials.configured.get(settings.credential)
    return type(settings), written, credential, [(file.st_mtime_ns, file.st_size) for file in files]


class Registry:
    def __init__(
        self,
        tools: Tools,
        builtins: Extension,
        extensions: Sequence[Extension],
        surroundings: Surroundings,
        generation: Generation,
    ) -> None:
        """Raises StartupError, which names every tool that is at fault."""
        self._local: dict[str, Entry] = {}
        self._remotes: dict[str, Remote] = {}
        names: list[tuple[str, str]] = []
        faults = []
        for extension in (builtins, *extensions):
            for tool in extension.tools:
                names.append((tool.name, extension.name))
                try:
                    self._local[tool.name] = Entry(tool, "builtin" if extension is builtins else "extension")
                except ValueError as error:
                    faults.append(f"tool {tool.name!r} of {extension.name}: {error}")
        for kind in (HttpRemote, OpenApiRemote, GrpcRemote, McpRemote):
            for index, settings in enumerate(getattr(tools, kind.origin)):
                try:
                    remote = generation.part(_made_from(settings, surroundings), partial(kind, surroundings, settings))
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

    async def find(self, name: str, caller: Caller, call: CallToolRequest | None = None) -> Entry:
        """Raises NotFound if there is no such tool, and Unavailable if there may be but it cannot be used now."""
        entry, tenant = self._local.get(name), caller.tenant
        if entry is None and (remote := await self._remote(name, caller, call.tokens if call else None)):
            if name in remote.refused:
                raise Unavailable("TOOL_UNAVAILABLE", f"tool {name!r} cannot be used: {remote.refused[name]}")
            entry = remote.entries.get(name)
            if entry is None and isinstance(remote, Toolset):
                entry = stand_in(remote, name.partition(".")[2], call if caller.mesh else None)
        if entry is None or not serves(entry.tool.tenants, tenant):
            hint = suggest(name, (entry.tool.name for entry in self.available(tenant)))
            if name in SET_UP_BY:
                hint = f"; set it up for this tenant under {SET_UP_BY[name]}"
            raise NotFound("TOOL_NOT_FOUND", f"no tool {name!r}{hint}")
        return entry

    async def expand(self, name: str, caller: Caller) -> list[Entry]:
        """Like `find`, but also takes a glob. A server that is down is an error only where the glob spells its name."""
        if not GLOB.search(name):
            return [await self.find(name, caller)]
        if not (named := await self._remote(name, caller)):
            start = GLOB.split(name)[0]
            await self._first_checks((server for server in self._remotes if server.startswith(start)), caller)
        elif named.locked:
            if name != named.name:
                raise Unavailable("TOOL_UNAVAILABLE", f"{name!r} cannot be matched: {named.problem}")
            return [await self.find(name.replace("*", own_name), caller) for own_name in (LIST, CALL)]
        found = [entry for entry in self.available(caller.tenant) if fnmatchcase(entry.tool.name, name)]
        if not found and not (named and named.name == name):
            raise NotFound("TOOL_NOT_FOUND", f"no tool matches {name!r}")
        return found

    async def among(self, names: Collection[str], caller: Caller) -> list[Entry]:
        """Those of these tools that can be called, or with no names, all."""
        await self._first_checks({*names, *map(_server_of, names)} or self._remotes, caller)
        return [entry for entry in self.available(caller.tenant) if not names or entry.tool.name in names]

    async def _first_checks(self, servers: Iterable[str], caller: Caller) -> None:
        """Waits for those that have not yet been heard from, as just after the start."""
        remotes = (
            each for name in servers if (each := self._remotes.get(name)) and serves(each.tenants, caller.tenant)
        )
        await asyncio.gather(*(each.check(caller) for each in remotes if not (each.entries or each.problem)))

    async def problems(self, caller: Caller, names: Sequence[str]) -> dict[str, ToolStatus]:
        """Checks the servers of these tools, or all, and gives those that are down and the tools that were refused."""
        wanted = {*names, *map(_server_of, names)} or self._remotes
        remotes = [
            each for each in self._remotes.values() if each.name in wanted and serves(each.tenants, caller.tenant)
        ]
        slow = set(remotes)

        async def check(remote: Remote) -> None:
            await remote.check(caller)
            slow.remove(remote)

        with suppress(TimeoutError):
            async with asyncio.timeout(STATUS_SECONDS):
                await asyncio.gather(*map(check, remotes))
        found = {}
        for remote in remotes:
            trouble = f"It gave no answer within {STATUS_SECONDS} s." if remote in slow else remote.problem
            for name, problem in (remote.refused | remote.absent | ({remote.name: trouble} if trouble else {})).items():
                found[name] = ToolStatus(name=name, origin=remote.origin, problem=problem)
        return found

    def credentials(self, tenant: str) -> set[str]:
        """Those that the tenant's tools name."""
        return {each.credential for each in self._remotes.values() if serves(each.tenants, tenant)}

    async def learn_with(self, tokens: Mapping[str, str], caller: Caller) -> None:
        """Asks servers whose tools are not known yet, with a caller's own tokens."""
        unknown = (each for each in self._remotes.values() if each.credential in tokens and not each.entries)
        theirs = (each for each in unknown if serves(each.tenants, caller.tenant))
        await asyncio.gather(*(each.check(caller, tokens[each.credential]) for each in theirs))

    async def _remote(self, name: str, caller: Caller, tokens: Mapping[str, str] | None = None) -> Remote | None:
        remote = self._remotes.get(name) or self._remotes.get(_server_of(name))
        if remote is None or not serves(remote.tenants, caller.tenant):
            return None
        unlisted = remote.learns and name not in remote.entries and not GLOB.search(name)
        if not remote.entries or (unlisted and time.monotonic() > remote.checked_at + FRESH_SECONDS):
            await remote.check(caller, (tokens or {}).get(remote.credential, ""))
            if remote.problem and not (remote.locked and isinstance(remote, Toolset)):
                raise Unavailable("TOOL_UNAVAILABLE", f"tool {name!r} cannot be used: {remote.problem}")
        return remote
