"""Waiting out an outage."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from runyard.kit.errors import Outage, RunyardError

T = TypeVar("T")


async def pause(attempt: int) -> None:
    """Backs off from 50 ms to a second, with jitter."""
    await asyncio.sleep(min(1.0, 0.05 * 2 ** min(attempt, 5)) * random.uniform(0.5, 1))


def time_to_retry(trouble: RunyardError, age: float) -> float:
    """For a provider's trouble that has lasted `age` seconds. The jitter keeps callers from coming back together."""
    least = trouble.retry_after or 0
    half = min(max(age + least, 0.25), max(age / 10, 10), 60) / 2
    return max(least, half) + random.uniform(0, half)


async def patiently(action: Callable[[], Awaitable[T]]) -> T:
    """Repeats an action, which must be safe to repeat, until no peer or store is down. Bound it with a timeout."""
    attempt = 0
    while True:
        try:
            return await action()
        except Outage:
            await pause(attempt)
            attempt += 1
