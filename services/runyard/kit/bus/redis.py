"""The bus of a cluster."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import MovedError

from runyard.kit.bus import Bus, Listener
from runyard.kit.bus.local import MAX_QUEUED, LocalBus
from runyard.kit.errors import StartupError

log = logging.getLogger(__name__)

# In cluster mode the braces keep every key on one node. There is too little here to be worth spreading.
PREFIX = "{runyard}:"
QUEUE, GROUP = f"{PREFIX}queue", "orchestrators"
TIMEOUT_SECONDS = 2
REST_SECONDS = 1
FAILURES = (RedisError, OSError)
# LocalBus.take, on Redis's clock.
TAKE = """
local clock = redis.call('TIME')
local now, seconds = clock[1] + clock[2] / 1e6, tonumber(ARGV[2])
local full_at = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), now) + seconds / ARGV[1]
if full_at - now > seconds + 1e-4 then return tostring(full_at - now - seconds) end
redis.call('SET', KEYS[1], string.format('%.6f', full_at), 'PX', math.ceil(seconds * 1000))
return '0'
"""


def _client(url: str, **address: object) -> Any:
    try:
        pool = BlockingConnectionPool.from_url(
            url, timeout=TIMEOUT_SECONDS, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS
        )
    except ValueError as error:
        raise StartupError(f"redis_url: {error}") from None
    pool.connection_kwargs.update(address)
    return Redis.from_pool(pool)


class RedisBus(Bus):
    def __init__(self, url: str) -> None:
        self._url = url
        # A cluster passes messages between its nodes, so those go to the one in the URL. Keys go where they live.
        self._redis = self._keys = _client(url)
        self._nodes: dict[tuple[str, int], Any] = {}
        self._take = self._redis.register_script(TAKE)
        self._fallback = LocalBus()
        self._resting_until = 0.0
        self._listeners: dict[bytes, Listener] = {}
        self._subscription = self._redis.pubsub(ignore_subscribe_messages=True)
        self._subscribing = asyncio.Lock()
        self._outbox: deque[tuple[str, bytes]] = deque(maxlen=MAX_QUEUED)
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def _try(self, command: Callable[[], Awaitable[Any]]) -> Any:
        """The command's reply, or None. After a failure Redis is left alone, so that nobody waits on it twice."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            try:
                return await command()
            except MovedError as moved:
                self._follow(moved.host, moved.port)
                return await command()
        except FAILURES as error:
            # After a failover, the node in the URL knows where the keys have gone.
            self._keys = self._redis
            log.warning("Redis cannot be used: %s", error)
            self._resting_until = time.monotonic() + REST_SECONDS
            return None

    def _follow(self, host: str, port: int) -> None:
        if (host, port) not in self._nodes:
            # A node that gives no host means the one that it was reached at.
            self._nodes[host, port] = _client(self._url, port=port, **({"host": host} if host else {}))
        self._keys = self._nodes[host, port]

    def _keep_running(self, job: Callable[[], Any]) -> None:
        task = self._tasks.get(job.__name__)
        if task is None or task.done():
            self._tasks[job.__name__] = asyncio.create_task(job())

    async def enqueue(self, item: str) -> None:
        await self._try(lambda: self._keys.xadd(QUEUE, {"item": item}, maxlen=MAX_QUEUED))

    async def dequeue(self) -> str:
        async def read() -> Any:
            try:
                # Nothing is acknowledged or reclaimed here: only a lease in SQL decides who owns a run.
                return await self._keys.xreadgroup(GROUP, "any", {QUEUE: ">"}, count=1, block=1000, noack=True) or []
            except MovedError:
                raise
            except ResponseError:
                with suppress(ResponseError):  # Another replica may have made it first.
                    await self._keys.xgroup_create(QUEUE, GROUP, id="0", mkstream=True)
                return None

        while not (reply := await self._try(read)):
            if reply is None:
                await asyncio.sleep(0.2)
        return str(reply[0][1][0][1][b"item"].decode())

    def publish(self, topic: str, message: bytes) -> None:
        self._outbox.append((PREFIX + topic, message))
        self._keep_running(self._send)

    async def _send(self) -> None:
        while self._outbox:
            pipeline = self._redis.pipeline(transaction=False)
            while self._outbox:
                pipeline.publish(*self._outbox.popleft())
            await self._try(pipeline.execute)

    async def listen(self, topic: str, listener: Listener) -> None:
        channel = (PREFIX + topic).encode()
        known, self._listeners[channel] = channel in self._listeners, listener
        if not known:
            await self._try(lambda: self._or_start_afresh(self._subscribe(channel)))
        self._keep_running(self._receive)

    def ignore(self, topic: str) -> None:
        self._listeners.pop((PREFIX + topic).encode(), None)

    async def _or_start_afresh(self, work: Awaitable[Any]) -> Any:
        """Drops the subscription once it fails. A listener and the reader may both be mending its one connection."""
        subscription = self._subscription
        try:
            return await work
        except (*FAILURES, RuntimeError) as error:
            if subscription is self._subscription:
                self._subscription = self._redis.pubsub(ignore_subscribe_messages=True)
                await subscription.aclose()
            raise ConnectionError(str(error)) from error

    async def _subscribe(self, *channels: bytes) -> None:
        async with self._subscribing:
            await self._subscription.subscribe(*channels)

    async def _reconcile(self) -> None:
        """Drops what nobody listens to any more, and adds what an outage left out."""
        active = self._subscription.channels.keys() - self._subscription.pending_unsubscribe_channels
        if spare := active - self._listeners.keys():
            async with self._subscribing:
                await self._subscription.unsubscribe(*spare)
        if missing := self._listeners.keys() - active:
            await self._subscribe(*missing)

    async def _receive(self) -> None:
        async def read() -> bool:
            await self._reconcile()
            if not self._subscription.subscribed:
                return False
            until = time.monotonic() + 1
            while time.monotonic() < until and self._subscription.subscribed:
                message = await self._subscription.get_message(timeout=1)
                if message and (listener := self._listeners.get(message["channel"])):
                    listener(message["data"])
            return True

        while True:
            if not await self._try(lambda: self._or_start_afresh(read())):
                await asyncio.sleep(0.2)

    async def take(self, key: str, limit: int, seconds: float) -> float:
        wait = await self._try(lambda: self._take([f"{PREFIX}rate:{key}"], [limit, seconds], self._keys))
        return await self._fallback.take(key, limit, seconds) if wait is None else float(wait)

    async def put(self, key: str, value: bytes, seconds: float) -> None:
        if not await self._try(lambda: self._keys.set(PREFIX + key, value, px=max(1, round(seconds * 1000)))):
            await self._fallback.put(key, value, seconds)

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values = await self._try(lambda: self._keys.mget([PREFIX + key for key in keys])) if keys else []
        return await self._fallback.get(keys) if values is None else list(values)

    async def close(self) -> None:
        # The library can swallow a cancellation that coincides with a timeout or a reply.
        while running := [task for task in self._tasks.values() if task.cancel()]:
            await asyncio.wait(running, timeout=0.1)
        with suppress(*FAILURES):
            await self._subscription.aclose()
            for client in (self._redis, *self._nodes.values()):
                await client.aclose()
