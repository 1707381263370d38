"""What replicas share for speed alone. SQL is the truth, so losing any of this delays work and never loses it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

Listener = Callable[[bytes], object]


class Bus(ABC):
    """No method raises when Redis is down: messages are dropped, and values and limits fall back to this process."""

    @abstractmethod
    async def enqueue(self, item: str) -> None:
        """Offers an item to one consumer."""

    @abstractmethod
    async def dequeue(self) -> str:
        """Waits for an item."""

    @abstractmethod
    def publish(self, topic: str, message: bytes) -> None:
        """Sends to whoever listens now, in order, without waiting."""

    @abstractmethod
    async def listen(self, topic: str, listener: Listener) -> None:
        """Sets this process's listener for a topic."""

    @abstractmethod
    def ignore(self, topic: str) -> None: ...

    @abstractmethod
    async def take(self, key: str, limit: int, seconds: float) -> float:
        """Takes one of `limit` tokens that refill over `seconds`. Gives 0, or else how long to wait for one."""

    @abstractmethod
    async def put(self, key: str, value: bytes, seconds: float) -> None: ...

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def close(self) -> None: ...
