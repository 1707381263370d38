"""Server-sent events, with keepalives."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from starlette.responses import StreamingResponse

from runyard.gateway.upstream import Upstream
from runyard.kit.errors import RunyardError


def frame(data: str, event: str = "") -> str:
    """`data` is one line, as JSON is."""
    return f"event: {event}\ndata: {data}\n\n" if event else f"data: {data}\n\n"


def event_stream(
    upstream: Upstream, frames: AsyncGenerator[str, None], on_error: Callable[[RunyardError], str]
) -> StreamingResponse:
    """The status has gone out by the time that `frames` raises, so `on_error` gives the stream's last frame."""
    ready: asyncio.Queue[str | None] = asyncio.Queue(1)

    async def produce() -> None:
        try:
            async with aclosing(frames):
                async for text in frames:
                    await ready.put(text)
        except RunyardError as error:
            await ready.put(on_error(error))
        await ready.put(None)

    async def body() -> AsyncIterator[str]:
        producing = asyncio.create_task(produce())
        try:
            while True:
                try:
                    async with asyncio.timeout(upstream.settings.http.keepalive_seconds):
                        text = await ready.get()
                except TimeoutError:
                    text = producing.result() if producing.done() else ": keepalive\n\n"
                if text is None:
                    return
                yield text
        finally:
            producing.cancel()

    return StreamingResponse(body(), media_type="text/event-stream")
