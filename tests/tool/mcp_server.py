"""An MCP server on stdio, built on the SDK."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("test")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def who() -> str:
    """Says which server this is."""
    return f"{sys.argv[1]} {os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('WITHHELD')}"


@server.tool()
def big(size: int) -> str:
    return "x" * size


@server.tool()
def trace(context: Context) -> str:
    return context.request_context.meta["traceparent"]


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
