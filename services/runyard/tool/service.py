"""Puts the tool service together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from runyard.ext import Extension
from runyard.kit.node import Node, Servicers
from runyard.kit.reloading import Generation, reloadable
from runyard.kit.settings import Settings
from runyard.kit.settings.tool import Tools
from runyard.tool.builtin.calculator import calculator
from runyard.tool.builtin.knowledge import knowledge_tools
from runyard.tool.builtin.records import record_tool
from runyard.tool.builtin.tasks import task_tool
from runyard.tool.builtin.web_fetch import fetch_tool
from runyard.tool.builtin.web_search import search_tool
from runyard.tool.credentials import Credentials
from runyard.tool.credentials.issued import Issued
from runyard.tool.credentials.servicer import forget_expired
from runyard.tool.http_client import HttpClient
from runyard.tool.ledger import Ledger
from runyard.tool.registry import Registry
from runyard.tool.remote import Surroundings
from runyard.tool.runner import Runner
from runyard.tool.secrecy import Secrets
from runyard.tool.servicer import ToolServicer
from runyard.tool.usage import Usage
from runyard.v1 import tool_pb2


async def _builtins(node: Node, settings: Tools, web: HttpClient) -> Extension:
    tools = [calculator, *knowledge_tools(node.peers), task_tool(node.database), fetch_tool(settings.web_fetch, web)]
    if settings.web_search:
        tools.append(search_tool(settings.web_search, web))
    if settings.records:
        tools.append(await asyncio.to_thread(record_tool, settings.records, node.settings.limits.document_bytes))
    return Extension("the built-in tools", tools)


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    database, lifecycle, limits = node.database, node.lifecycle, node.settings.limits
    usage, web = Usage(database, node.meter, lifecycle), HttpClient(reuse_connections=False)
    ledger = Ledger(database, lifecycle, node.settings, node.instance, alone=node.alone)
    issued = Issued()
    if not node.one_off:
        lifecycle.every(3600, partial(forget_expired, database))

    async def build(settings: Settings, generation: Generation) -> ToolServicer:
        secrets, credentials = Secrets.of(settings.tools), Credentials(settings, node.keyring, issued)
        surroundings = Surroundings(lifecycle, limits, secrets, credentials, node.one_off)
        builtins = await _builtins(node, settings.tools, web)
        registry = Registry(settings.tools, builtins, node.extensions, surroundings, generation)
        runner = Runner(node.tracer, limits, usage, secrets, credentials)
        return ToolServicer(database, limits, registry, runner, ledger, usage, credentials)

    async with aclosing(web), reloadable(build, node.settings, lifecycle) as servicer:
        yield {tool_pb2.DESCRIPTOR.services_by_name["ToolService"]: servicer}
        await usage.flush()
