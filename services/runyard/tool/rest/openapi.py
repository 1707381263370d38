"""The operations of an OpenAPI description as tools."""

import asyncio
import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yarl import URL

from runyard.ext import OutcomeUnknown, Tool, ToolError
from runyard.ext.schemas import folded
from runyard.kit.settings.core import MIB
from runyard.kit.settings.tool import OpenApi
from runyard.tool.addresses import url_address
from runyard.tool.calls import Unauthorized
from runyard.tool.entries import Entry
from runyard.tool.http_client import read_start
from runyard.tool.remote import CONNECT_SECONDS, Surroundings, Toolset
from runyard.tool.rest.remote import READS
from runyard.tool.rest.sender import Sender, check_connection

if TYPE_CHECKING:
    from runyard.tool.rest.description import Description, Operation

MAX_DESCRIPTION_BYTES = 64 * MIB
FETCH_SECONDS = 60
REFRESH_SECONDS = 300


class OpenApiRemote(Toolset):
    origin = "openapi"

    def __init__(self, surroundings: Surroundings, settings: OpenApi) -> None:
        super().__init__(surroundings, settings)
        self._settings = settings
        self._sender = Sender(settings, surroundings.limits.tool_result_bytes)
        self._base_url, self._digest = str(settings.base_url or ""), b""
        self.learns = not isinstance(settings.spec, Path)
        if not isinstance(settings.spec, Path):
            self.check_every(REFRESH_SECONDS)
            return
        try:
            with settings.spec.open("rb") as file:
                self._learn(file.read(MAX_DESCRIPTION_BYTES + 1))
        except OSError as error:
            raise ValueError(f"{settings.spec}: {error.strerror}") from None
        # A misspelt name would leave an operation without the approval that was meant for it.
        for name, hint in self.absent.items():
            raise ValueError(f"`tools` names {name}, but {hint}")

    async def refresh(self, granted: Mapping[str, str]) -> None:
        """If the description cannot be had, the tools stay as they were."""
        if not self.learns:
            return await check_connection(self._base_url)
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                data = await self._fetch(granted)
            await asyncio.to_thread(self._learn, data)
        except (ValueError, OutcomeUnknown, TimeoutError) as error:
            raise ToolError(f"Its description cannot be used: {str(error) or 'it did not arrive in time'}") from None

    async def _fetch(self, granted: Mapping[str, str]) -> bytes:
        url = URL(str(self._settings.spec))
        # The API's keys are for the API alone.
        headers = {**self._sender.headers, **granted} if _same_server(url, URL(self._base_url or url)) else {}
        async with self._sender.pooled.request("GET", url, CONNECT_SECONDS, headers=headers) as reply:
            if reply.status in (401, 403):
                raise Unauthorized(f"Its description cannot be used: HTTP {reply.status}")
            if reply.status != 200:
                raise ValueError(
                    f"HTTP {reply.status}" + (", and no redirect is followed" if reply.status < 400 else "")
                )
            return await read_start(reply, MAX_DESCRIPTION_BYTES)

    def _learn(self, data: bytes) -> None:
        from runyard.tool.rest.description import Description  # Slow to import.

        if len(data) > MAX_DESCRIPTION_BYTES:
            raise ValueError(f"the description is longer than {MAX_DESCRIPTION_BYTES} bytes")
        if (digest := hashlib.sha256(data).digest()) == self._digest:
            return
        description, settings = Description(data), self._settings
        self._base_url = str(settings.base_url or self._server_of(description))
        operations = list(description.operations())
        for pattern in settings.operations:
            if not any(fnmatchcase(each.name, pattern) for each in operations):
                raise ValueError(f"no operation matches {pattern!r}")
        chosen = [
            each for each in operations if any(fnmatchcase(each.name, glob) for glob in settings.operations or "*")
        ]
        base = self._base_url.partition("?")[0].rstrip("/")
        make = partial(self._entry, description, description.routing(base), url_address(base))
        self.offer([(each.name, partial(make, each)) for each in chosen])
        left_out = {f"{settings.name}.{each.name}" for each in operations}
        self.absent = {name: hint for name, hint in self.absent.items() if name not in left_out}
        bound = {folded(name) for entry in self.entries.values() for name in entry.tool.bind}
        if strays := [name for name in settings.bind if folded(name) not in bound]:
            self.entries = {}
            raise ValueError(f"bind names {strays[0]!r}, which is an argument of no operation")
        self._digest = digest

    def _server_of(self, description: "Description") -> URL:
        """A description from a URL may not send the calls, and so the keys, to any server but its own."""
        source = URL(str(self._settings.spec) if self.learns else "")
        server = source.join(URL(description.server_url)) if self.learns else URL(description.server_url)
        if server.scheme not in ("http", "https") or not server.host:
            raise ValueError("the description names no server; set base_url")
        if self.learns and not _same_server(server, source):
            raise ValueError(f"the description names another server, {server.origin()}; set base_url to allow that")
        return server

    def _entry(
        self,
        description: "Description",
        routing: Mapping[str, re.Pattern[str]],
        shown_base: str,
        operation: "Operation",
        name: str,
        policy: dict[str, Any],
    ) -> Entry:
        fixed = {*self._sender.headers, *map(str.lower, URL(self._base_url).query)}
        text, schema, route = description.read(operation, self._base_url, fixed)
        route = replace(route, routing=routing.values())
        own = self._settings.tools.get(operation.name)
        if route.method in READS and not any(
            each and "effect" in each.model_fields_set for each in (self._settings, own)
        ):
            policy["effect"] = "read"
        own_bind = own.bind if own else {}
        policy["bind"] = _bound({**self._settings.bind, **own_bind}, own_bind, schema, route.body_argument)
        send = partial(self._sender.send, route, self.connect_seconds(policy["timeout_seconds"]))
        tool = Tool(name=name, description=text, input_schema=schema, run=send, **policy)
        return Entry(tool, self.origin, f"{route.method} {shown_base}{operation.path}", self.credential, route.request)

    async def aclose(self) -> None:
        await super().aclose()
        await self._sender.aclose()


def _same_server(first: URL, second: URL) -> bool:
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


def _bound(bind: Mapping[str, str], needed: Mapping[str, str], schema: Any, body_argument: str) -> dict[str, str]:
    """The bindings that this operation has arguments for, under its own spelling of them."""
    body = schema["properties"].get(body_argument, {})
    inside = {folded(name) for each in (body, *body.get("anyOf", ())) for name in each.get("properties", ())}
    bound: dict[str, str] = {}
    for name, source in bind.items():
        if folded(name) in inside:
            raise ValueError(f"{name} cannot be bound, since it is inside `{body_argument}`")
        spellings = {folded(f"{place}{name}") for place in ("", "query", "header")}
        found = {argument: source for argument in schema["properties"] if folded(argument) in spellings}
        if name in needed and not found:
            raise ValueError(f"bind names {name!r}, which is not one of its arguments")
        bound |= found
    return bound
