"""Rests a model that fails, on every replica."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cachetools import LRUCache
from opentelemetry.metrics import CallbackOptions, Meter, Observation

from runyard.ext import Fault, ProviderError
from runyard.kit.bus import Bus
from runyard.router.models import Model

REST_SECONDS = {
    Fault.RATE_LIMITED: 60,
    Fault.UNAVAILABLE: 30,
    Fault.NOT_FOUND: 600,
    Fault.BAD_KEY: 300,
    Fault.NO_CREDIT: 300,
}
WHOLE_PROVIDER = (Fault.BAD_KEY, Fault.NO_CREDIT)


class Rest(NamedTuple):
    until: float
    reason: str
    # The provider named this time, so it holds even when no other model is left.
    demanded: bool


def _keys(model: Model) -> tuple[str, str]:
    """A new address or key does not inherit the old one's rest."""
    return f"rest:{model.account}:{model.name}", f"rest:{model.account}:{model.endpoint.name}"


class Breakers:
    def __init__(self, bus: Bus, meter: Meter) -> None:
        self._bus = bus
        self._open_until: LRUCache[str, float] = LRUCache(1024)
        meter.create_observable_gauge(
            "runyard.model.breaker.open", [self._observe], description="1 while a model rests after a failure."
        )

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        now = time.time()
        return [Observation(int(until > now), {"model": label}) for label, until in list(self._open_until.items())]

    async def rests(self, models: Sequence[Model]) -> dict[str, Rest]:
        """By name, for those that rest now."""
        values = await self._bus.get([key for model in models for key in _keys(model)]) if models else []
        rests = {}
        for position, model in enumerate(models):
            if found := [Rest(*json.loads(value)) for value in values[2 * position : 2 * position + 2] if value]:
                rests[model.name] = max(found)
            self._open_until[model.label] = max(found).until if found else 0
        return rests

    async def trip(self, model: Model, error: ProviderError) -> None:
        demanded = error.retry_after if error.fault is Fault.RATE_LIMITED else None
        seconds = REST_SECONDS.get(error.fault, 0) if demanded is None else demanded
        if seconds >= 0.001:
            rest = Rest(time.time() + seconds, error.reason, demanded is not None)
            self._open_until[model.label] = rest.until
            await self._bus.put(_keys(model)[error.fault in WHOLE_PROVIDER], json.dumps(rest).encode(), seconds)

    async def reset(self, model: Model) -> None:
        self._open_until[model.label] = 0
        for key in _keys(model):
            await self._bus.put(key, b"", 1)
