"""An MCP server whose tools ask the user. With `old` it speaks only the revision that asks in mid-call."""

import sys
from pathlib import Path
from typing import Annotated

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from pydantic import BaseModel

server = MCPServer("asking")


class Seat(BaseModel):
    row: int


def note(file, line):
    with Path(file).open("a") as notes:
        print(line, file=notes)


def there() -> Elicit[Seat]:
    return Elicit("Which row, going?", Seat)


def back() -> Elicit[Seat]:
    return Elicit("Which row, coming back?", Seat)


@server.tool()
def book(
    file: str,
    first: Annotated[ElicitationResult[Seat], Resolve(there)],
    second: Annotated[ElicitationResult[Seat], Resolve(back)],
) -> str:
    rows = " ".join(str(each.data.row) if each.action == "accept" else each.action for each in (first, second))
    note(file, rows)
    return rows


@server.tool()
async def pay(file: str, context: Context, patience: float = 600, insist: bool = True) -> str:
    """Has done half of its work by the time that it asks."""
    note(file, "paid")
    with anyio.move_on_after(patience):
        answer = await context.elicit(f"Which row, {Path(file).name}?", Seat)
        if answer.action == "accept":
            return f"row {answer.data.row}"
    if insist:
        raise ToolError("no seat")
    return "any row"


async def serve_the_old_revision():
    async with stdio_server() as streams:
        await serve_loop(server._lowlevel_server, *streams, lifespan_state=None)


if __name__ == "__main__":
    anyio.run(serve_the_old_revision if sys.argv[1] == "old" else server.run_stdio_async)
