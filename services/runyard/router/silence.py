"""Notices an attempt that brings no content, whatever keepalives and empty events its stream carries."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from runyard.ext import Endpoint, Fault, ProviderError

T = TypeVar("T")
LOOK_SECONDS = 1


class Silence:
    def __init__(self, endpoint: Endpoint, content: Callable[[], int], flowing: Callable[[], None]) -> None:
        """`content` gives the characters so far. `flowing` is called as more of them keep coming."""
        self._content, self._flowing, self._most = content, flowing, endpoint.timeout_seconds
        # A local model may first have to be fetched, wait its turn and read a long prompt.
        self._slow_to_start = endpoint.api == "local"
        self._heard, self._heard_at = 0, time.monotonic()
        self._deadline = asyncio.timeout(None)

    async def bound(self, answer: Awaitable[T]) -> T:
        self._look_later()
        try:
            async with self._deadline:
                return await answer
        except TimeoutError:
            if not self._deadline.expired():
                raise
            raise ProviderError(Fault.UNAVAILABLE, f"it was silent for {self._most:g} s (timeout_seconds)") from None
        finally:
            self._timer.cancel()

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(min(LOOK_SECONDS, self._most / 4), self._look)

    def _look(self) -> None:
        if (characters := self._content()) != self._heard:
            if self._heard:
                self._flowing()
            self._heard, self._heard_at = characters, time.monotonic()
        elif time.monotonic() - self._heard_at >= self._most and (self._heard or not self._slow_to_start):
            self._deadline.reschedule(0)
            return
        self._look_later()
