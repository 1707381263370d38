"""Ends work that may last for days once there is no point in it."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")


async def unless(stop: asyncio.Future[Any], work: Awaitable[T], error: Exception) -> T:
    """The work's result. If `stop` comes first, the work is cancelled and the error raised."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, stop], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise error
        return task.result()
    finally:
        task.cancel()


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """For a request whose body has been read. The server itself never cancels a handler."""

    async def hung_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    listening = asyncio.create_task(hung_up())
    try:
        return await unless(listening, work, ClientDisconnect())
    finally:
        listening.cancel()
