"""The client for HTTP tools and the web."""

import asyncio
import importlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import TYPE_CHECKING, Any

from runyard.ext import OutcomeUnknown, ToolError

if TYPE_CHECKING:
    from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession

MAX_HEADER_BYTES = 64 * 1024


class NotConnected(ToolError):
    def __init__(self, cause: OSError) -> None:
        reason = os.strerror(cause.errno) if isinstance(cause, ConnectionError) and cause.errno else cause.strerror
        super().__init__(f"Could not connect: {reason or type(cause).__name__}.")


def _broken(error: Exception) -> OutcomeUnknown:
    return OutcomeUnknown(f"The connection broke after the request was sent ({type(error).__name__}).")


async def _only_once(request: "ClientRequest", send: "ClientHandlerType") -> "ClientResponse":
    """Left to itself, aiohttp sends a PUT, DELETE or GET again when the connection breaks."""
    import aiohttp

    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        if isinstance(error, aiohttp.ClientConnectorError):
            raise
        raise _broken(error) from None


class HttpClient:
    """It keeps no cookies, follows no redirects and never sends a request twice."""

    def __init__(self, *, reuse_connections: bool, trust: SSLContext | None = None) -> None:
        self._reuse, self._trust = reuse_connections, trust
        self._session: ClientSession | None = None

    @asynccontextmanager
    async def request(
        self, method: str, url: Any, connect_seconds: float, **options: Any
    ) -> AsyncIterator["ClientResponse"]:
        """Raises NotConnected if nothing was sent, and OutcomeUnknown if it broke later. Neither quotes the URL."""
        if self._session is None:
            await asyncio.to_thread(importlib.import_module, "aiohttp")
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=not self._reuse, ssl=self._trust or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"user-agent": "Runyard"},
            skip_auto_headers=["content-type"],
            middlewares=[_only_once],
            max_field_size=MAX_HEADER_BYTES,
        )
        timeout = aiohttp.ClientTimeout(connect=connect_seconds)
        try:
            async with self._session.request(method, url, allow_redirects=False, timeout=timeout, **options) as reply:
                yield reply
        except aiohttp.ConnectionTimeoutError as error:
            raise NotConnected(error) from None
        except aiohttp.ClientConnectorError as error:
            raise NotConnected(error.os_error) from None
        except aiohttp.ClientError as error:
            raise _broken(error) from None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


async def read_start(reply: "ClientResponse", limit: int) -> bytes:
    """The body, or if it is longer than the limit, a little more than that. The rest is never read."""
    body = bytearray()
    while len(body) <= limit and (chunk := await reply.content.read(limit + 1 - len(body))):
        body += chunk
    return bytes(body)


def decoded(body: bytes, charset: str | None, *, html: bool = False) -> str:
    """As a browser would. Only HTML may declare its own encoding."""
    from w3lib.encoding import html_to_unicode

    charset = charset or (None if html else "utf-8")
    return html_to_unicode(charset and f"charset={charset}", body)[1]
