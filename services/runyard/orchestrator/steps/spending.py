"""What a model call has spent so far, for when its end is never seen.

A crash takes this knowledge with it. So under a token or cost limit the log holds a stake, which is raised to stay
ahead of the call, and which the next owner charges.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.kit.tokens import estimate_input
from runyard.orchestrator.steps.budget import tokens_of
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import AttemptStarted, GenerateRequest

# Some models think before their first word, and show nothing of it.
SILENT_TOKENS_PER_SECOND = 100
FIRST_STAKE_TOKENS = 128
TICK_SECONDS = 0.5


class Meter:
    def __init__(self, request: GenerateRequest) -> None:
        self._request = request
        self.attempt: AttemptStarted | None = None
        self.characters = self.hidden_tokens = 0
        self._started_at = self._silent_seconds = 0.0

    @cached_property
    def _input_tokens(self) -> int:
        return estimate_input(self._request)

    def start(self, attempt: AttemptStarted) -> None:
        self.attempt, self._started_at, self._silent_seconds = attempt, time.monotonic(), 0.0

    def stop(self, charged: Usage) -> None:
        """An attempt is over. The next one has that much less of the allowance."""
        self.attempt, self.characters, self.hidden_tokens = None, 0, 0
        allowance = self._request.allowance
        if allowance.HasField("tokens"):
            allowance.tokens = max(0, allowance.tokens - tokens_of(charged))
        if allowance.HasField("cost_usd"):
            allowance.cost_usd = max(0, allowance.cost_usd - charged.cost_usd)

    def _output_tokens(self) -> int:
        if not (self.characters or self.hidden_tokens):
            self._silent_seconds = time.monotonic() - self._started_at
        # The router reports hidden output only as it doubles.
        seen = math.ceil(self.characters / BYTES_PER_TOKEN) + 2 * self.hidden_tokens
        return seen + int(self._silent_seconds * SILENT_TOKENS_PER_SECOND)

    def _usage(self, output_tokens: int, input_usd: float, output_usd: float) -> Usage:
        """The provider's output cap keeps an attempt within its allowance."""
        allowance, usage = self._request.allowance, Usage(input_tokens=self._input_tokens, estimated=True)
        if allowance.HasField("tokens"):
            usage.input_tokens = min(usage.input_tokens, allowance.tokens)
            output_tokens = min(output_tokens, allowance.tokens - usage.input_tokens)
        usage.output_tokens, usage.cost_usd = output_tokens, usage.input_tokens * input_usd + output_tokens * output_usd
        if allowance.HasField("cost_usd"):
            usage.cost_usd = min(usage.cost_usd, allowance.cost_usd)
        return usage

    def spent(self, times: int = 1) -> Usage | None:
        if not (attempt := self.attempt):
            return None
        usage = self._usage(times * self._output_tokens(), attempt.input_token_usd, attempt.output_token_usd)
        usage.unpriced = attempt.unpriced
        return usage

    def first_stake(self, worst_case: Usage) -> Usage:
        """No model is chosen yet, so a token costs what it does on average in the worst case."""
        price = worst_case.cost_usd / max(1, tokens_of(worst_case))
        return self._usage(min(FIRST_STAKE_TOKENS, worst_case.output_tokens), price, price)

    def stake_above(self, stake: Usage) -> Usage | None:
        """Twice the output so far, once that has come near the stake."""
        if self.attempt and 3 * self._output_tokens() > 2 * stake.output_tokens:
            raised = self.spent(times=2)
            return raised if raised and raised.output_tokens > stake.output_tokens else None
        return None

    @contextmanager
    def ticking(self, look: Callable[[], None] | None) -> Iterator[None]:
        """Looks now and then, since a silent call spends too."""

        async def tick() -> None:
            while look:
                await asyncio.sleep(TICK_SECONDS)
                look()

        task = asyncio.create_task(tick()) if look else None
        try:
            yield
        finally:
            if task:
                task.cancel()
