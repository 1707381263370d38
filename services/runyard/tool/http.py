"""Tools behind HTTP."""

import asyncio
from collections.abc import Mapping
from typing import Any

from runyard.ext import Tool, ToolError
from runyard.ext.text import dump_json
from runyard.kit.settings.tool import HttpTool
from runyard.tool.addresses import url_address
from runyard.tool.calls import Call, ServerFailure, Unauthorized
from runyard.tool.entries import Entry, policy_of, revealed
from runyard.tool.http_client import HttpClient, NotConnected, decoded, read_start
from runyard.tool.remote import RECHECK_SECONDS, Remote, Surroundings
from runyard.v1.message_pb2 import EFFECT_WRITE

# No encoding takes more for a character, so reading this much always shows whether a result must be cut.
BYTES_PER_CHARACTER = 4
NOT_TEXT = ("image/", "audio/", "video/", "application/pdf", "application/zip")


class HttpRemote(Remote):
    origin = "http"
    learns = False

    def __init__(self, surroundings: Surroundings, settings: HttpTool) -> None:
        super().__init__(surroundings, settings)
        self._url = settings.url
        self._headers = {"content-type": "application/json"} | revealed(settings.headers)
        self._connect_seconds = self.connect_seconds(settings.timeout_seconds)
        self._body_limit = (surroundings.limits.tool_result_bytes + 2) * BYTES_PER_CHARACTER
        self._pooled, self._unpooled = HttpClient(reuse_connections=True), HttpClient(reuse_connections=False)
        tool = Tool(
            name=settings.name,
            description=settings.description,
            input_schema=settings.input_schema,
            run=self._post,
            **policy_of(settings),
        )
        self.entries = {tool.name: Entry(tool, self.origin, f"POST {url_address(str(settings.url))}", self.credential)}

    async def _post(self, arguments: dict[str, Any], call: Call) -> str:
        # A server may close an idle connection just as it is used, and that cannot be told from a crash in
        # mid-call. So a write, which cannot be sent again, gets a new connection.
        client = self._unpooled if call.effect == EFFECT_WRITE else self._pooled
        body, headers = dump_json(arguments).encode(), self._headers | call.headers()
        async with client.request("POST", str(self._url), self._connect_seconds, data=body, headers=headers) as reply:
            text = decoded(await read_start(reply, self._body_limit), reply.charset)
        if reply.content_type.startswith(NOT_TEXT):
            text = f"[The reply is {reply.content_type}, which cannot be shown as text.]"
        if 200 <= reply.status < 300:
            return text or f"Done: HTTP {reply.status}, with no body."
        if reply.status == 401:
            raise Unauthorized(f"HTTP 401: {text}", reply.headers.get("www-authenticate", ""))
        raise (ToolError if 400 <= reply.status < 500 else ServerFailure)(f"HTTP {reply.status}: {text}")

    async def refresh(self, granted: Mapping[str, str]) -> None:
        """Only opens a connection, since any request might do something."""
        try:
            async with asyncio.timeout(RECHECK_SECONDS):
                _, writer = await asyncio.open_connection(str(self._url.host).strip("[]"), self._url.port)
        except OSError as error:
            raise NotConnected(error) from None
        writer.close()

    async def aclose(self) -> None:
        await super().aclose()
        await self._pooled.aclose()
        await self._unpooled.aclose()
