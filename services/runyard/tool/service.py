"""Gathers the tools from the built-ins, the configuration and extensions, and serves them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from runyard.ext import Extension
from runyard.kit.node import Node, Servicers
from runyard.tool.builtin.calculator import calculator
from runyard.tool.builtin.knowledge import knowledge_tools
from runyard.tool.builtin.tasks import task_tool
from runyard.tool.http import HttpClient, http_tool
from runyard.tool.registry import Registry
from runyard.tool.servicer import ToolServicer
from runyard.tool.usage import Usage
from runyard.v1 import tool_pb2


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    settings, limits = node.settings.tools, node.settings.limits
    async with AsyncExitStack() as stack:
        pooled = await stack.enter_async_context(aclosing(HttpClient()))
        unpooled = await stack.enter_async_context(aclosing(HttpClient(force_close=True)))
        builtins = [calculator, *knowledge_tools(node.peers), task_tool(node.database)]
        groups = [
            ("builtin", Extension("the built-in tools", builtins)),
            ("http", Extension("tools.http", [http_tool(each, limits, pooled, unpooled) for each in settings.http])),
            *(("extension", extension) for extension in node.extensions),
        ]
        registry = Registry(groups, [])
        usage = Usage(node)
        stack.push_async_callback(usage.flush)
        yield {tool_pb2.DESCRIPTOR.services_by_name["ToolService"]: ToolServicer(node, registry, usage)}
