"""The two ways to an MCP server, each with a bound on the size of a reply."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from runyard.ext.text import parse_json
from runyard.kit.rpc.transport import MAX_MESSAGE_BYTES
from runyard.kit.settings.tool import McpServer
from runyard.tool.calls import ServerFailure
from runyard.tool.entries import revealed

log = logging.getLogger(__name__)

EXIT_SECONDS = 2


@dataclass
class Exchange:
    """What the SDK neither lets a caller set nor tells it of the HTTP request behind a message."""

    headers: Mapping[str, str]
    # Set for a call, whose own request is the first. Later ones answer the server's pings and questions.
    only_first: bool = False
    status: int = 0
    challenge: str = ""
    too_long: bool = False


current_exchange: ContextVar[Exchange] = ContextVar("exchange")


def reply_too_long() -> ServerFailure:
    return ServerFailure(f"The reply is longer than {MAX_MESSAGE_BYTES} bytes, and was dropped.")


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, exchange: Exchange) -> None:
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
    request.headers.update(current_exchange.get().headers)


async def _on_response(response: httpx2.Response) -> None:
    exchange = current_exchange.get()
    response.stream = _Capped(response.stream, exchange)
    if response.request.method == "POST" and not (exchange.only_first and exchange.status):
        exchange.status, exchange.challenge = response.status_code, response.headers.get("www-authenticate", "")


@asynccontextmanager
async def over_http(settings: McpServer, granted: Mapping[str, str], timeout: httpx2.Timeout) -> AsyncIterator[Any]:
    http = await asyncio.to_thread(
        httpx2.AsyncClient,
        headers={"accept-encoding": "identity", **revealed(settings.headers), **granted},
        timeout=timeout,
        # As with HTTP tools: no connection that may be stale, and no redirect.
        limits=httpx2.Limits(max_keepalive_connections=0, max_connections=None),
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


@asynccontextmanager
async def over_pipes(settings: McpServer, on_end: Callable[[bool], None]) -> AsyncIterator[Any]:
    """The SDK's own would hold a line of any length. `on_end` is told whether the output ended in one too long."""
    environment = get_default_environment() | {name: value.get_secret_value() for name, value in settings.env.items()}
    process = await anyio.open_process(
        [str(settings.command), *settings.args],
        env=environment,
        cwd=settings.cwd,
        stderr=sys.__stderr__,
        start_new_session=True,
    )
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, collect = anyio.create_memory_object_stream[SessionMessage]()
    broken = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)

    async def read() -> None:
        assert process.stdout
        lines = BufferedByteReceiveStream(process.stdout)
        with deliver:
            try:
                while True:
                    line = (await lines.receive_until(b"\n", MAX_MESSAGE_BYTES)).decode(errors="replace")
                    if message := _parsed(line, settings.name):
                        await deliver.send(message)
            except (anyio.DelimiterNotFound, anyio.IncompleteRead, *broken) as error:
                on_end(isinstance(error, anyio.DelimiterNotFound))

    async def write() -> None:
        assert process.stdin
        try:
            async for each in collect:
                await process.stdin.send(
                    each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
                )
        except broken:
            on_end(False)
            deliver.close()

    with incoming, outgoing, collect:
        async with anyio.create_task_group() as pipes:
            pipes.start_soon(read)
            pipes.start_soon(write)
            try:
                yield incoming, outgoing
            finally:
                with anyio.CancelScope(shield=True):
                    await _stop(process)
                pipes.cancel_scope.cancel()


def _parsed(line: str, server: str) -> SessionMessage | None:
    with suppress(ValueError):
        return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
    with suppress(ValueError):  # Half of a surrogate pair, as JavaScript leaves when it cuts a text.
        return SessionMessage(jsonrpc_message_adapter.validate_python(parse_json(line), by_name=False))
    log.warning("an MCP server wrote a line that is no message", extra={"server": server})
    return None


async def _stop(process: Process) -> None:
    assert process.stdin
    with anyio.move_on_after(EXIT_SECONDS), suppress(OSError, anyio.BrokenResourceError):
        await process.stdin.aclose()
        await process.wait()
    await terminate_posix_process_tree(process, EXIT_SECONDS)
    with anyio.move_on_after(EXIT_SECONDS):
        await process.aclose()
