"""Sends a route's requests, and says what the replies mean."""

import asyncio
import ssl
from typing import TYPE_CHECKING, Any

from yarl import URL

from runyard.ext import ToolError
from runyard.kit.settings.tool import HttpTool, OpenApi
from runyard.tool.calls import Call, ServerFailure, Unauthorized
from runyard.tool.entries import revealed
from runyard.tool.http_client import HttpClient, NotConnected, decoded, read_start
from runyard.tool.remote import RECHECK_SECONDS
from runyard.tool.rest.requests import Route
from runyard.v1.message_pb2 import EFFECT_WRITE

if TYPE_CHECKING:
    from aiohttp import ClientResponse

# No encoding takes more for a character, so reading this much always shows whether a result must be cut.
BYTES_PER_CHARACTER = 4
NOT_TEXT = ("image/", "audio/", "video/", "application/pdf", "application/zip", "application/gzip")


class Sender:
    def __init__(self, settings: HttpTool | OpenApi, result_bytes: int) -> None:
        """Raises ValueError if `ca_file` cannot be used."""
        self.headers = revealed(settings.headers)
        self._body_limit = (result_bytes + 2) * BYTES_PER_CHARACTER
        try:
            trust = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else None
        except OSError as error:
            raise ValueError(f"ca_file {settings.ca_file}: {error.strerror}") from None
        self.pooled = HttpClient(reuse_connections=True, trust=trust)
        self._unpooled = HttpClient(reuse_connections=False, trust=trust)

    async def send(self, route: Route, connect_seconds: float, arguments: dict[str, Any], call: Call) -> str:
        # A server may close an idle connection just as it is used, and that cannot be told from a crash in
        # mid-call. So a write, which cannot be sent again, gets a new connection.
        client = self._unpooled if call.effect == EFFECT_WRITE else self.pooled
        request = route.request(arguments)
        url, headers = URL(request.url, encoded=True), request.headers | self.headers | call.headers()
        async with client.request(route.method, url, connect_seconds, data=request.body, headers=headers) as reply:
            text = decoded(await read_start(reply, self._body_limit), reply.charset)
        if reply.content_type.startswith(NOT_TEXT):
            text = f"[The reply is {reply.content_type}, which cannot be shown as text.]"
        if 200 <= reply.status < 300:
            return _pointers(reply) + (text or f"Done: HTTP {reply.status}, with no body.")
        said = f"HTTP {reply.status}: {text}"
        if reply.status == 401:
            raise Unauthorized(said, reply.headers.get("www-authenticate", ""))
        raise (ToolError if 400 <= reply.status < 500 else ServerFailure)(said)

    async def aclose(self) -> None:
        await self.pooled.aclose()
        await self._unpooled.aclose()


def _pointers(reply: "ClientResponse") -> str:
    """What a body alone would keep from the model: that a list goes on, and where a new thing is."""
    if 'rel="next"' in reply.headers.get("link", "") and (following := reply.links.get("next")):
        return f"[This is one page of several. The next is {URL(following['url']).path_qs}]\n"
    if reply.content_length == 0 and (location := reply.headers.get("location")):
        return f"[Location: {location}]\n"
    return ""


async def check_connection(url: str) -> None:
    """Only opens a connection, since any request might do something."""
    try:
        async with asyncio.timeout(RECHECK_SECONDS):
            _, writer = await asyncio.open_connection(URL(url).raw_host, URL(url).port)
    except OSError as error:
        raise NotConnected(error) from None
    writer.close()
