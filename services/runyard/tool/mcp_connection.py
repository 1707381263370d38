"""One connection to an MCP server. This module imports the SDK, which is slow, so it is loaded on first use."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from runyard.ext import OutcomeUnknown, ToolError
from runyard.ext.text import dump_json
from runyard.kit.node import Lifecycle
from runyard.kit.rpc.transport import MAX_MESSAGE_BYTES
from runyard.kit.settings.tool import McpServer
from runyard.tool.calls import Call, ServerFailure
from runyard.tool.entries import revealed

MAX_PAGES = 100


@dataclass
class _Exchange:
    """What the SDK neither lets a caller set nor tells it of the HTTP request behind a call."""

    headers: dict[str, str]
    status: int = 0
    too_long: bool = False


_exchange: ContextVar[_Exchange] = ContextVar("exchange")


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, exchange: _Exchange) -> None:
        self._stream, self._exchange = stream, exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                self._exchange.too_long = True
                raise httpx2.ReadError("the reply is too long")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _on_request(request: httpx2.Request) -> None:
    if exchange := _exchange.get(None):
        request.headers.update(exchange.headers)


async def _on_response(response: httpx2.Response) -> None:
    if (exchange := _exchange.get(None)) and response.request.method == "POST":
        exchange.status = response.status_code
        response.stream = _Capped(response.stream, exchange)


class Connection:
    """It opens and closes in a task of its own, as the SDK's cancel scopes demand."""

    def __init__(self, settings: McpServer, lifecycle: Lifecycle, call_seconds: float) -> None:
        self.calls = 0
        self._settings = settings
        self._call_seconds = call_seconds
        self._client: Client | None = None
        self._problem = "it closed the connection"
        self._pipe_open: Callable[[], bool] = lambda: True
        self._retired = False
        self._tried, self._unused = asyncio.Event(), asyncio.Event()
        self.task = lifecycle.spawn(self._hold())

    @property
    def usable(self) -> bool:
        return not self._retired and self._pipe_open()

    def retire(self) -> None:
        """Closes once the calls under way have ended."""
        self._retired = True
        if not self.calls:
            self._unused.set()

    async def opened(self) -> Client:
        await self._tried.wait()
        if self._client is None:
            raise ToolError(f"The MCP server {self._settings.name} cannot be reached: {self._problem}.")
        return self._client

    async def tools(self) -> list[types.Tool]:
        client, found, cursor = await self.opened(), [], None
        try:
            async with asyncio.timeout(self._settings.connect_seconds):
                for _ in range(MAX_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    found += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            self.retire()
            raise ToolError(f"The MCP server {self._settings.name} did not list its tools: {_cause(error)}.") from None
        return found

    async def call(self, name: str, arguments: dict[str, Any], call: Call) -> str | None:
        """Gives nothing if the server has forgotten this session, and so refused the call."""
        client = await self.opened()
        exchange = _Exchange(call.headers())
        token = _exchange.set(exchange)
        meta: Any = {"runyard/idempotency-key": call.call_id}
        self.calls += 1
        try:
            result = await client.call_tool(name, arguments, meta=meta)
        except SessionNotFoundError:
            self.retire()
            return None
        except MCPError as error:
            if exchange.too_long:
                raise ServerFailure(f"The reply is longer than {MAX_MESSAGE_BYTES} bytes, and was dropped.") from None
            raise _meaning(error, exchange.status) from None
        finally:
            _exchange.reset(token)
            self.calls -= 1
            if self._retired:
                self.retire()
        if result.is_error:
            raise ToolError(_text(result))
        return _text(result)

    async def _hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                # A result that breaks its own output schema is still what happened, so it is passed on.
                client = Client(self._transport(), validate_tool_results=False, cache=None)
                async with asyncio.timeout(self._settings.connect_seconds):
                    self._client = await stack.enter_async_context(client)
                self._tried.set()
                await self._unused.wait()
        except Exception as error:
            self._problem = _cause(error)
        finally:
            self._client, self._retired = None, True
            self._tried.set()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        settings = self._settings
        if settings.command:
            environment = {name: value.get_secret_value() for name, value in settings.env.items()}
            program = StdioServerParameters(
                command=settings.command, args=settings.args, env=environment, cwd=settings.cwd
            )
            async with stdio_client(program, sys.__stderr__ or sys.stderr) as streams:
                reader: Any = streams[0]
                # A program that has exited is started again before a call, rather than leave that call in doubt.
                self._pipe_open = lambda: reader.statistics().open_send_streams > 0
                yield streams
            return
        http = await asyncio.to_thread(
            httpx2.AsyncClient,
            headers={"accept-encoding": "identity"} | revealed(settings.headers),
            timeout=httpx2.Timeout(self._call_seconds + settings.connect_seconds, connect=self._call_seconds / 2),
            # As with HTTP tools: no connection that may be stale, and no redirect.
            limits=httpx2.Limits(max_keepalive_connections=0),
            max_redirects=0,
            event_hooks={"request": [_on_request], "response": [_on_response]},
            trust_env=False,
        )
        async with (
            http,
            streamable_http_client(
                str(settings.url), http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


def _meaning(error: MCPError, status: int) -> Exception:
    if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout) and not status:
        return ToolError("Could not connect to the MCP server.")
    if isinstance(error, ConnectionClosedError):
        return OutcomeUnknown("The connection to the MCP server broke after the call was sent.")
    said = f"HTTP {status}: {error.message}" if status >= 300 else error.message
    not_understood = status < 300 and error.code in (types.METHOD_NOT_FOUND, types.INVALID_PARAMS)
    return ToolError(said) if not_understood or 400 <= status < 500 else ServerFailure(said)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it gave no answer in time (connect_seconds)"
    return str(error) if isinstance(error, MCPError | OSError) else type(error).__name__


def _text(result: types.CallToolResult) -> str:
    parts = []
    for block in result.content:
        match block:
            case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                parts.append(text)
            case types.ResourceLink(name=name, uri=uri):
                parts.append(f"{name}: {uri}")
            case _:
                parts.append(f"[{block.type} content was left out]")
    if not parts and result.structured_content is not None:
        return dump_json(result.structured_content)
    return "\n".join(parts)
