"""Tools behind HTTP, and the client that all of this service's HTTP goes through."""

import asyncio
import importlib
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from pydantic import SecretStr

from runyard.ext import OutcomeUnknown, Tool, ToolError
from runyard.kit.settings.core import Limits
from runyard.kit.settings.tool import HttpTool
from runyard.kit.telemetry import traceparent
from runyard.kit.text import dump_json
from runyard.tool.calls import Call, ServerFailure
from runyard.tool.entries import policy_of
from runyard.v1.message_pb2 import EFFECT_WRITE

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

CONNECT_SECONDS = 10
# UTF-16 takes twice the bytes that the same text takes as a result.
BYTES_PER_RESULT_BYTE = 2


def revealed(secrets: Mapping[str, SecretStr]) -> dict[str, str]:
    return {name: secret.get_secret_value() for name, secret in secrets.items()}


def call_headers(call: Call) -> dict[str, str]:
    headers = {"idempotency-key": quote(call.call_id, safe="/:"), "traceparent": traceparent()}
    return {name: value for name, value in headers.items() if value}


class HttpClient:
    """It keeps no cookies, follows no redirects and never resends a POST."""

    def __init__(self, **connector_options: Any) -> None:
        self._options = connector_options
        self._session: ClientSession | None = None

    @asynccontextmanager
    async def request(
        self, method: str, url: Any, connect_seconds: float = CONNECT_SECONDS, **options: Any
    ) -> AsyncIterator["ClientResponse"]:
        """Raises ToolError if nothing was sent, and OutcomeUnknown if it broke later. Neither quotes the URL."""
        if self._session is None:
            await asyncio.to_thread(importlib.import_module, "aiohttp")
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, **self._options),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"user-agent": "Runyard"},
        )
        timeout = aiohttp.ClientTimeout(connect=connect_seconds)
        try:
            async with self._session.request(method, url, allow_redirects=False, timeout=timeout, **options) as reply:
                yield reply
        except aiohttp.ConnectionTimeoutError:
            raise ToolError("Could not connect: it timed out.") from None
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error
            reason = os.strerror(cause.errno) if isinstance(cause, ConnectionError) and cause.errno else cause.strerror
            raise ToolError(f"Could not connect: {reason or type(cause).__name__}.") from None
        except aiohttp.ClientError as error:
            raise OutcomeUnknown(f"The connection broke after the request was sent ({type(error).__name__}).") from None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


async def read_start(reply: "ClientResponse", limit: int) -> bytes:
    """The body, or if it is longer than the limit, a little more than that. The rest is never read."""
    body = bytearray()
    while len(body) <= limit and (chunk := await reply.content.read(limit + 1 - len(body))):
        body += chunk
    return bytes(body)


def decoded(body: bytes, charset: str | None) -> str:
    try:
        return body.decode(charset or "utf-8", "replace")
    except (LookupError, UnicodeError):
        return body.decode(errors="replace")


def http_tool(settings: HttpTool, limits: Limits, pooled: HttpClient, unpooled: HttpClient) -> Tool:
    url = str(settings.url)
    headers = {"content-type": "application/json"} | {
        name.lower(): value for name, value in revealed(settings.headers).items()
    }
    # Well within the call's own time, since only until then is it certain that nothing was sent.
    connect_seconds = min(CONNECT_SECONDS, (settings.timeout_seconds or limits.tool_seconds) / 2)

    async def post(arguments: dict[str, Any], call: Call) -> str:
        # A server may close an idle connection just as it is used, and that cannot be told from a crash in
        # mid-call. So a write, which cannot be sent again, gets a new connection.
        client = unpooled if call.effect == EFFECT_WRITE else pooled
        body = dump_json(arguments).encode()
        async with client.request(
            "POST", url, connect_seconds, data=body, headers=headers | call_headers(call)
        ) as reply:
            text = decoded(
                await read_start(reply, (limits.tool_result_bytes + 2) * BYTES_PER_RESULT_BYTE), reply.charset
            )
        if 200 <= reply.status < 300:
            return text
        raise (ToolError if 400 <= reply.status < 500 else ServerFailure)(f"HTTP {reply.status}: {text}")

    return Tool(
        name=settings.name,
        description=settings.description,
        input_schema=settings.input_schema,
        run=post,
        **policy_of(settings),
    )
