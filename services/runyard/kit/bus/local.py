"""The bus of a lone process."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from cachetools import LRUCache, TLRUCache

from runyard.kit.bus import Bus, Listener

MAX_QUEUED = 10_000
MAX_VALUE_BYTES = 32 * 2**20


class LocalBus(Bus):
    def __init__(self) -> None:
        self._queue: asyncio.Queue[str] = asyncio.Queue(MAX_QUEUED)
        self._listeners: dict[str, Listener] = {}
        self._full_at: LRUCache[str, float] = LRUCache(100_000)
        self._values: TLRUCache[str, tuple[bytes, float]] = TLRUCache(
            MAX_VALUE_BYTES, ttu=lambda _, entry, now: now + entry[1], getsizeof=lambda entry: len(entry[0]) + 200
        )

    async def enqueue(self, item: str) -> None:
        with suppress(asyncio.QueueFull):
            self._queue.put_nowait(item)

    async def dequeue(self) -> str:
        return await self._queue.get()

    def publish(self, topic: str, message: bytes) -> None:
        if listener := self._listeners.get(topic):
            listener(message)

    async def listen(self, topic: str, listener: Listener) -> None:
        self._listeners[topic] = listener

    def ignore(self, topic: str) -> None:
        self._listeners.pop(topic, None)

    async def take(self, key: str, limit: int, seconds: float) -> float:
        # A token bucket as one number: the time at which it will be full again.
        now = time.monotonic()
        full_at = max(self._full_at.get(key, now), now) + seconds / limit
        if full_at - now > seconds + 1e-6:
            return full_at - now - seconds
        self._full_at[key] = full_at
        return 0

    async def put(self, key: str, value: bytes, seconds: float) -> None:
        self._values[key] = value, seconds

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [entry[0] if (entry := self._values.get(key)) else None for key in keys]

    async def close(self) -> None:
        self._listeners.clear()
