"""What an MCP server's results and errors mean."""

from contextlib import suppress
from typing import Any

import httpx2
import mcp_types as types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from runyard.ext import OutcomeUnknown, ToolError
from runyard.ext.text import dump_json, parse_json
from runyard.tool.calls import ServerFailure, Unauthorized
from runyard.tool.mcp.transports import Exchange

REFUSALS = (types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.URL_ELICITATION_REQUIRED)


def text_of(result: types.CallToolResult) -> str:
    parts = []
    for block in result.content:
        match block:
            case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                parts.append(text)
            case types.ResourceLink(name=name, uri=uri):
                parts.append(f"{name}: {uri}")
            case _:
                parts.append(f"[{block.type} content was left out]")
    if result.structured_content is not None and not _repeats(result.structured_content, parts):
        parts.append(dump_json(result.structured_content))
    return "\n".join(parts)


def _repeats(data: Any, texts: list[str]) -> bool:
    """Servers often give the same data as text too. The SDK wraps what is no object, and gives a text for each item."""
    if isinstance(data, dict) and len(data) == 1:
        (inner,) = data.values()
        items = inner if isinstance(inner, list) and len(inner) == len(texts) else []
        if any(_says(text, inner) for text in texts) or (items and all(map(_says, texts, items))):
            return True
    return any(_says(text, data) for text in texts)


def _says(text: str, value: Any) -> bool:
    with suppress(ValueError):
        return text == value or bool(parse_json(text) == value)
    return False


def meaning(error: MCPError, exchange: Exchange) -> Exception:
    """Of an error in answer to a call."""
    status = exchange.status
    if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout) and not status:
        return ToolError("Could not connect to the MCP server.")
    if isinstance(error, ConnectionClosedError):
        return OutcomeUnknown("The connection to the MCP server broke after the call was sent.")
    said = cause(error, exchange)
    if status == 401:
        return Unauthorized(said, exchange.challenge)
    if error.code == types.URL_ELICITATION_REQUIRED:
        said += f" {dump_json(error.data)}"
    return ToolError(said) if 400 <= status < 500 or (status < 300 and error.code in REFUSALS) else ServerFailure(said)


def cause(error: BaseException, exchange: Exchange) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it gave no answer in time (connect_seconds)"
    said = str(error) if isinstance(error, MCPError | OSError) else type(error).__name__
    return f"HTTP {exchange.status}: {said}" if exchange.status >= 300 else said
