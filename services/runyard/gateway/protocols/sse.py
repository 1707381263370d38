"""Server-sent events, with keepalives."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from runyard.gateway.racing import while_connected
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import RunyardError


def frame(data: str, event: str = "") -> str:
    """`data` is one line, as JSON is."""
    return f"event: {event}\ndata: {data}\n\n" if event else f"data: {data}\n\n"


class EventStream(StreamingResponse):
    """The status has gone out by the time that `frames` raises, so `on_error` gives the stream's last frame."""

    def __init__(
        self, upstream: Upstream, frames: AsyncGenerator[str, None], on_error: Callable[[RunyardError], str]
    ) -> None:
        super().__init__(frames, media_type="text/event-stream")
        self._frames, self._on_error = frames, on_error
        self._quiet_seconds, self._last_sent = upstream.settings.http.keepalive_seconds, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        with suppress(ClientDisconnect):
            await while_connected(receive, self._send_frames(send))

    async def _send_frames(self, send: Send) -> None:
        keeping_alive, last = asyncio.create_task(self._keep_alive(send)), ""
        try:
            async with aclosing(self._frames):
                async for text in self._frames:
                    await self._send(send, text)
        except RunyardError as error:
            last = self._on_error(error)
        finally:
            keeping_alive.cancel()
        await self._send(send, last, more=False)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + self._quiet_seconds - time.monotonic())
            if time.monotonic() >= self._last_sent + self._quiet_seconds:
                await self._send(send, ": keepalive\n\n")

    def _send(self, send: Send, text: str, more: bool = True) -> Awaitable[None]:
        self._last_sent = time.monotonic()
        return send({"type": "http.response.body", "body": text.encode(), "more_body": more})
