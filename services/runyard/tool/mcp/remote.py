"""The tools of an MCP server."""

import asyncio
import importlib
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from runyard.ext import Tool, ToolError
from runyard.ext.text import clean
from runyard.kit.settings.tool import McpServer
from runyard.tool.addresses import mcp_address
from runyard.tool.calls import Call, Unauthorized
from runyard.tool.entries import Entry
from runyard.tool.remote import Surroundings, Toolset

if TYPE_CHECKING:
    from runyard.tool.mcp.connection import Connection

REFRESH_SECONDS = 15
# How long the connection for one token outlives its last call.
IDLE_SECONDS = 300
CLOSE_SECONDS = 10


class McpRemote(Toolset):
    origin = "mcp"

    def __init__(self, surroundings: Surroundings, settings: McpServer) -> None:
        super().__init__(surroundings, settings)
        self._settings = settings
        self.address = mcp_address(settings)
        default = surroundings.limits.tool_seconds
        self._call_seconds = max(policy.timeout_seconds or default for policy in (settings, *settings.tools.values()))
        # One for each token, since a session belongs to whoever opened it.
        self._connections: dict[frozenset[tuple[str, str]], Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listed: list[dict[str, Any]] | None = None
        self.check_every(REFRESH_SECONDS)

    def _connection(self, granted: Mapping[str, str]) -> "Connection":
        from runyard.tool.mcp.connection import Connection

        connection = self._connections.get(key := frozenset(granted.items()))
        if connection is None or not connection.usable:
            connection = Connection(self._settings, granted, self.surroundings.lifecycle, self._call_seconds)
            self._connections[key] = connection
            self._tasks.add(connection.task)
            connection.task.add_done_callback(self._tasks.discard)
        return connection

    async def refresh(self, granted: Mapping[str, str]) -> None:
        await asyncio.to_thread(importlib.import_module, "runyard.tool.mcp.connection")
        for key, each in list(self._connections.items()):
            if key and not each.calls and time.monotonic() > each.used_at + IDLE_SECONDS:
                self._connections.pop(key).retire()
        connection = self._connection(granted)
        # A server that does one thing at a time would look dead while it works.
        if connection.calls and self.entries:
            return
        try:
            try:
                listed = await connection.tools()
            except ToolError:
                if not self.entries:
                    raise
                listed = await self._connection(granted).tools()  # It may only have restarted.
        except ToolError as error:
            if isinstance(error, Unauthorized) and self.credential and self.entries:
                return  # It is up, and shows its tools only to users. They stay as one of them last saw them.
            self.entries, self._listed = {}, None
            raise
        if listed != self._listed:
            await asyncio.to_thread(self.offer, [(tool["name"], partial(self._entry, tool)) for tool in listed])
            self._listed = listed

    def _entry(self, listed: dict[str, Any], name: str, policy: dict[str, Any]) -> Entry:
        """The effect comes from the configuration alone: a server's own hints are never trusted."""
        schema = listed.get("inputSchema") or {}
        if not isinstance(schema, dict):
            raise ValueError("input_schema: it must be a JSON object")
        tool = Tool(
            name=name,
            description=clean(str(listed.get("description") or "")),
            input_schema=schema,
            run=partial(self._call, listed["name"], self.connect_seconds(policy["timeout_seconds"])),
            **policy,
        )
        return Entry(tool, self.origin, self.address, self.credential)

    async def _call(self, name: str, connect_seconds: float, arguments: dict[str, Any], call: Call) -> str:
        from runyard.tool.mcp.connection import SessionLost

        for _ in range(2):
            connection = self._connection(call.granted)
            try:
                await asyncio.wait_for(connection.opened(), connect_seconds)
            except TimeoutError:
                raise ToolError(f"The MCP server {self._settings.name} is still starting.") from None
            with suppress(SessionLost):
                return await connection.call(name, arguments, call)
        raise ToolError(f"The MCP server {self._settings.name} refused the call: it keeps losing its session.")

    async def aclose(self) -> None:
        await super().aclose()
        if tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=CLOSE_SECONDS)
