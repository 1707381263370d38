"""Waiting out an outage."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from runyard.kit.errors import Outage

T = TypeVar("T")


async def pause(attempt: int) -> None:
    """Backs off from 50 ms to a second, with jitter."""
    await asyncio.sleep(min(1.0, 0.05 * 2 ** min(attempt, 5)) * random.uniform(0.5, 1))


async def patiently(action: Callable[[], Awaitable[T]]) -> T:
    """Repeats an action, which must be safe to repeat, until no peer or store is down. Bound it with a timeout."""
    attempt = 0
    while True:
        try:
            return await action()
        except Outage:
            await pause(attempt)
            attempt += 1
