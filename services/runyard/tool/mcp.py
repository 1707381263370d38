"""The tools of an MCP server."""

import asyncio
import importlib
from functools import partial
from typing import TYPE_CHECKING, Any

from runyard.ext import Tool, ToolError
from runyard.ext.text import clean, suggest
from runyard.kit.node import Node
from runyard.kit.settings.tool import McpServer
from runyard.tool.addresses import mcp_address
from runyard.tool.calls import Call
from runyard.tool.entries import Entry, check_policy, policy_of
from runyard.tool.remote import Remote

if TYPE_CHECKING:
    import mcp_types

    from runyard.tool.mcp_connection import Connection

REFRESH_SECONDS = 15
CLOSE_SECONDS = 10


class McpRemote(Remote):
    origin = "mcp"

    def __init__(self, node: Node, settings: McpServer) -> None:
        policies = [settings, *settings.tools.values()]
        for policy in policies:
            check_policy(policy)
        listed = [
            tenant for each in settings.tools.values() if "tenants" in each.model_fields_set for tenant in each.tenants
        ]
        super().__init__(node, f"{settings.name}.*", [*settings.tenants, *listed])
        self._settings = settings
        self._address = mcp_address(settings)
        self._call_seconds = max(policy.timeout_seconds or node.settings.limits.tool_seconds for policy in policies)
        # The last is the current one. Others are finishing their calls.
        self._connections: list[Connection] = []
        self._listed: list[mcp_types.Tool] | None = None
        if not node.one_off:
            node.lifecycle.every(REFRESH_SECONDS, self.check)

    def _connection(self) -> "Connection":
        from runyard.tool.mcp_connection import Connection

        if not (self._connections and self._connections[-1].usable):
            self._connections = [each for each in self._connections if not each.task.done()]
            for each in self._connections:
                each.retire()
            self._connections.append(Connection(self._settings, self.node.lifecycle, self._call_seconds))
        return self._connections[-1]

    async def refresh(self) -> None:
        await asyncio.to_thread(importlib.import_module, "runyard.tool.mcp_connection")
        connection = self._connection()
        # A server that does one thing at a time would look dead while it works.
        if connection.calls and self.entries:
            return
        try:
            try:
                listed = await connection.tools()
            except ToolError:
                if not self.entries:
                    raise
                listed = await self._connection().tools()  # It may only have restarted.
        except ToolError:
            self.entries, self._listed = {}, None
            raise
        if listed != self._listed:
            self.entries, self.refused = await asyncio.to_thread(self._describe, listed)
            self.absent = self.refused.keys() - {clean(f"{self._settings.name}.{each.name}") for each in listed}
            self._listed = listed

    def _describe(self, listed: list["mcp_types.Tool"]) -> tuple[dict[str, Entry], dict[str, str]]:
        """The effect comes from the configuration alone: a server's own hints are never trusted."""
        entries, refused, settings = {}, {}, self._settings
        for offered in listed:
            own = settings.tools.get(offered.name)
            policy = policy_of(settings) | (policy_of(own, exclude_unset=True) if own else {})
            tool = Tool(
                name=clean(f"{settings.name}.{offered.name}"),
                description=offered.description or "",
                input_schema=offered.input_schema,
                run=partial(self._call, offered.name, self.connect_seconds(policy["timeout_seconds"])),
                **policy,
            )
            try:
                entries[tool.name] = Entry(tool, self.origin, self._address)
            except ValueError as error:
                refused[tool.name] = clean(str(error))
        offered_names = [offered.name for offered in listed]
        for name in settings.tools.keys() - offered_names:
            refused[f"{settings.name}.{name}"] = f"the server has no such tool{suggest(name, offered_names)}"
        return entries, refused

    async def _call(self, name: str, connect_seconds: float, arguments: dict[str, Any], call: Call) -> str:
        for _ in range(2):
            connection = self._connection()
            try:
                await asyncio.wait_for(connection.opened(), connect_seconds)
            except TimeoutError:
                raise ToolError(f"The MCP server {self._settings.name} is still starting.") from None
            if (text := await connection.call(name, arguments, call)) is not None:
                return text
        raise ToolError(f"The MCP server {self._settings.name} refused the call: it keeps losing its session.")

    async def aclose(self) -> None:
        await super().aclose()
        if tasks := [connection.task for connection in self._connections]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=CLOSE_SECONDS)
