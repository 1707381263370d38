"""What a service is given to work with."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from opentelemetry.metrics import Meter

from runyard.ext import Extension
from runyard.kit.bus import Bus
from runyard.kit.errors import Outage, RunyardError
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.rpc.peers import Peers
from runyard.kit.sealing import Keyring
from runyard.kit.settings import Settings
from runyard.kit.sql import Database
from runyard.kit.telemetry import Tracer

log = logging.getLogger(__name__)

T = TypeVar("T")
Servicers: TypeAlias = Mapping[ServiceDescriptor, object]


def log_if_a_bug(task: asyncio.Task[Any]) -> None:
    """For a task whose caller may have left. Otherwise asyncio would log a refusal or an outage as a bug too."""
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, RunyardError):
        log.error("work for a request failed", exc_info=error)


@dataclass(frozen=True)
class Change:
    """New settings that are ready for use. One of the two is called, and neither may fail."""

    switch: Callable[[], None]
    discard: Callable[[], None] = lambda: None


@dataclass
class Lifecycle:
    """A process's phases, and the background work that ends with it."""

    # All listeners are bound, so peers in this process can be called.
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    # Awaited as the process starts to stop, while gRPC still serves.
    on_drain: list[Callable[[], Awaitable[None]]] = field(default_factory=list)
    # Awaited once gRPC serves, before the process says that it is ready. A StartupError stops the start.
    on_ready: list[Callable[[], Awaitable[None]]] = field(default_factory=list)
    # Given new settings. Each prepares and changes nothing yet, and a StartupError from any refuses them for all.
    on_reload: list[Callable[[Settings], Awaitable[Change]]] = field(default_factory=list)
    _tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs work apart from any request. It is cancelled last of all, after every service has stopped."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits work that goes on to its end even if this caller is cancelled."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(log_if_a_bug)
        return await asyncio.shield(task)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("background work failed", exc_info=error)

    def every(self, seconds: float, job: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Runs a job once ready, and again after each pause. A failure is logged, and the next turn comes."""

        name = getattr(job, "func", job).__qualname__

        async def repeat() -> None:
            await self.ready.wait()
            while True:
                try:
                    await job()
                except Outage as error:
                    log.warning("%s is delayed: %s", name, error.message)
                except Exception:
                    log.exception("%s failed", name)
                await asyncio.sleep(seconds)

        return self.spawn(repeat())

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=1)


@dataclass(frozen=True)
class Node:
    """Each service's `service.py` has `serve(node)`, an async context manager that yields its servicers."""

    settings: Settings
    database: Database
    bus: Bus
    peers: Peers
    tokens: MeshTokens
    keyring: Keyring
    tracer: Tracer
    meter: Meter
    extensions: Sequence[Extension]
    lifecycle: Lifecycle
    # Unique to this start of this process.
    instance: str
    # The mesh lives for one command, so it must take up no work but what that command asks for.
    one_off: bool

    @property
    def alone(self) -> bool:
        """No other process can be running this service, so whatever it finds in progress is dead."""
        return not self.database.postgres
