"""A run's token and cost limits, shared by all its branches."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runyard.v1.agent_pb2 import Limits
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import Allowance


def tokens_of(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens


class Budget:
    def __init__(self, limits: Limits, spent: Usage) -> None:
        self._tokens = limits.max_total_tokens
        self._cost = limits.max_cost_usd
        self._spent = spent
        self._held: list[Allowance] = []
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @property
    def limited(self) -> bool:
        return bool(self._tokens or self._cost)

    def _free(self) -> Allowance:
        free = Allowance()
        if self._tokens:
            free.tokens = max(0, self._tokens - tokens_of(self._spent) - sum(held.tokens for held in self._held))
        if self._cost:
            free.cost_usd = max(0, self._cost - self._spent.cost_usd - sum(held.cost_usd for held in self._held))
        return free

    def _fits(self, need: Usage | None) -> Allowance | None:
        free = self._free()
        if (
            need is None
            or (self._tokens and tokens_of(need) > free.tokens)
            or (self._cost and need.cost_usd > free.cost_usd)
        ):
            return None
        return Allowance(
            tokens=tokens_of(need) if self._tokens else None, cost_usd=need.cost_usd if self._cost else None
        )

    @asynccontextmanager
    async def reserve(self, need: Usage | None) -> AsyncIterator[tuple[Allowance, bool]]:
        """Holds a call's worst case, `need`. If that is None or will not fit, it waits to hold all that is left.

        Also tells whether the allowance is all that is left. Record the call's usage before leaving the block.
        """
        if not self.limited:
            yield Allowance(), True
            return
        async with self._queue:
            while (fitting := self._fits(need)) is None and self._held:
                self._released.clear()
                await self._released.wait()
            free = self._free()
            allowance = free if fitting is None else fitting
            self._held.append(allowance)
        try:
            yield allowance, allowance == free
        finally:
            self._held.remove(allowance)
            self._released.set()

    def exhausted(self, need: Usage) -> tuple[str, str]:
        """The reason and message for the limit that a call of this size runs into first."""
        free = self._free()
        tokens_bind = free.tokens * need.cost_usd <= free.cost_usd * tokens_of(need)
        if self._tokens and (tokens_bind or not self._cost):
            used = f"max_total_tokens is {self._tokens} and {tokens_of(self._spent)} are used"
            return "TOKEN_LIMIT", f"{used}; the next model call may take up to {tokens_of(need)}"
        limit = f"{self._cost:.9f}".rstrip("0").rstrip(".")
        used = f"max_cost_usd is {limit} and ${self._spent.cost_usd:.6f} is used"
        return "COST_LIMIT", f"{used}; the next model call may cost up to ${need.cost_usd:.6f}"
