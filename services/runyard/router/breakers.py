"""Rests a model that fails, on every replica, and lets a few calls through to see whether it is back."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from cachetools import LRUCache, TTLCache
from opentelemetry.metrics import CallbackOptions, Meter, Observation

from runyard.ext import Endpoint, Fault, ProviderError
from runyard.kit.bus import Bus
from runyard.kit.identity import Caller

# How long calls that have another model keep away.
REST_SECONDS = {
    Fault.RATE_LIMITED: 60,
    Fault.UNAVAILABLE: 30,
    Fault.NOT_FOUND: 600,
    Fault.BAD_KEY: 300,
    Fault.NO_CREDIT: 300,
}
WHOLE_PROVIDER = (Fault.BAD_KEY, Fault.NO_CREDIT)
PASSING = (Fault.UNAVAILABLE, Fault.RATE_LIMITED)
# Calls that have no other model send one probe in this time, which grows with the trouble's age.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 5
# A longer Retry-After may be a mistake, or about one request, and would shut everybody out. It is probed slowly.
LONGEST_BELIEVED_SECONDS, DOUBTING_PAUSE_SECONDS = 60, 10
# Calls that are sent away are told to come back no faster than this, within the time above.
RETURNS_PER_SECOND = 100
# For so long after a rest has run out, still only probes are sent.
WARY_SECONDS = 30
# For so long a call is known to have failed before.
REPEAT_SECONDS = 180
# For so long a healthy model is not asked about again, so another replica's rest may be seen this late.
HEALTHY_SECONDS = 0.5


class Guarded(Protocol):
    """A model, of any kind."""

    @property
    def name(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def account(self) -> str: ...
    @property
    def endpoint(self) -> Endpoint: ...


class Call(NamedTuple):
    """Stays the same over all the tries of one request."""

    user: str
    id: str

    @classmethod
    def of(cls, caller: Caller, id: str) -> "Call":
        user = f"{caller.tenant!r}{caller.user!r}"
        return cls(user, user + id)


class Rest(NamedTuple):
    since: float
    # 0 while only one call has failed, which may be that call's own fault.
    until: float
    # Before this not even a probe is sent.
    quiet_until: float
    # The provider asked for that quiet.
    demanded: bool
    # Of the last failure.
    reason: str
    message: str
    user: str
    call: str

    @property
    def in_force(self) -> bool:
        return self.until > time.time()

    @property
    def pause(self) -> float:
        return min(max((time.time() - self.since) / 4, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)

    @property
    def demanded_wait(self) -> float:
        return max(0, self.quiet_until - time.time()) if self.demanded else 0

    def as_error(self, call: Call) -> ProviderError:
        """A provider may quote a request, so its words are only for the user who got them."""
        fault = Fault(self.reason)
        told = f"it is resting after other calls met {'a rate limit' if fault is Fault.RATE_LIMITED else 'failures'}"
        return ProviderError(fault, self.message if call.user == self.user else told)


def _keys(model: Guarded) -> tuple[str, str]:
    """A new address or key does not inherit the old one's rest."""
    return f"breaker:{model.account}:{model.name}", f"breaker:{model.account}:{model.endpoint.name}"


class Breakers:
    def __init__(self, bus: Bus, meter: Meter) -> None:
        self._bus = bus
        self._open_until: LRUCache[str, float] = LRUCache(1024)
        # What this replica last saw, so that an answer from a healthy model costs no write.
        self._seen: TTLCache[str, Rest] = TTLCache(1024, max(REST_SECONDS.values()))
        self._healthy_until: LRUCache[str, float] = LRUCache(1024)
        self._last_return: LRUCache[str, float] = LRUCache(1024)
        meter.create_observable_gauge(
            "runyard.model.breaker.open", [self._observe], description="1 while a model rests after a failure."
        )

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        now = time.time()
        return [Observation(int(until > now), {"model": label}) for label, until in list(self._open_until.items())]

    async def rests(self, models: Sequence[Guarded]) -> dict[str, Rest]:
        """By name, for those that take only probes now."""
        now = time.monotonic()
        models = [model for model in models if self._healthy_until.get(model.name, 0) < now]
        values = await self._bus.get([key for model in models for key in _keys(model)]) if models else []
        rests = {}
        for position, model in enumerate(models):
            found = [Rest(*json.loads(value)) for value in values[2 * position : 2 * position + 2] if value]
            self._note(model, rest := max(found, key=lambda each: (each.until > 0, each.quiet_until), default=None))
            if not rest:
                self._healthy_until[model.name] = now + HEALTHY_SECONDS
            elif rest.until:
                rests[model.name] = rest
        return rests

    def _note(self, model: Guarded, rest: Rest | None) -> None:
        self._open_until[model.label] = rest.until if rest else 0
        if rest:
            self._seen[model.name] = rest
        elif self._seen:
            self._seen.pop(model.name, None)

    async def probe(self, model: Guarded, rest: Rest, *, needed: bool) -> float:
        """Gives 0 if this call may try the model, or else how long to wait. It is `needed` if the call has no other."""
        # The failed probes of those who need it must not keep the others from ever looking.
        pause = rest.pause if needed else REST_SECONDS[Fault(rest.reason)]
        earliest = rest.quiet_until if needed else min(rest.until, rest.since + pause)
        wait = max(earliest - time.time(), rest.demanded_wait)
        return wait or await self._bus.take(f"probe:{needed}:{rest.since}:{_keys(model)[0]}", 1, pause)

    def turn_to_return(self, model: Guarded, wait: float) -> float:
        """When to come back, for a call that must wait so long at least. A crowd is spread out."""
        now = time.time()
        turn = max(now + wait, self._last_return.get(model.name, 0) + 1 / RETURNS_PER_SECOND)
        self._last_return[model.name] = min(turn, now + LONGEST_BELIEVED_SECONDS)
        return max(wait, self._last_return[model.name] - now)

    async def failed(self, model: Guarded, error: ProviderError, call: Call) -> None:
        if error.fault not in REST_SECONDS:
            return
        key, repeat_key = _keys(model)[error.fault in WHOLE_PROVIDER], f"failed:{call.id}:{model.name}"
        stored, is_repeat = await self._bus.get([key, repeat_key])
        before, now, asked = Rest(*json.loads(stored)) if stored else None, time.time(), error.retry_after or 0
        blames_itself, after_another = error.overloaded or asked > 0, before is not None and before.call != call.id
        until = before.until if before else 0
        # A request that always fails must not keep a model from the others, so its repeats weigh less.
        is_trouble = after_another and (blames_itself or until > 0) if is_repeat else after_another or blames_itself
        if is_trouble or error.fault not in PASSING:
            until = now + (min(asked, LONGEST_BELIEVED_SECONDS) or REST_SECONDS[error.fault])
        rest = Rest(before.since if before else now, until, 0, asked > 0, error.reason, str(error), *call)
        quiet, demanded_earlier = wait_after(error) or rest.pause, before.demanded_wait if before else 0
        if demanded_earlier > quiet:
            rest, quiet = rest._replace(demanded=True), demanded_earlier
        rest = rest._replace(quiet_until=now + quiet)
        self._note(model, rest)
        await self._bus.put(key, json.dumps(rest).encode(), max(until - now, quiet) + WARY_SECONDS)
        self._healthy_until.clear()
        await self._bus.put(repeat_key, b"1", REPEAT_SECONDS)

    async def answered(self, model: Guarded) -> None:
        """Ends a rest. A call that was already under way does not void a wait that the provider has asked for."""
        if (rest := self._seen.get(model.name)) and not (rest.until and rest.demanded_wait):
            self._note(model, None)
            self._last_return.pop(model.name, None)
            for key in _keys(model):
                await self._bus.put(key, b"", 1)


def wait_after(error: ProviderError) -> float:
    """As much of a Retry-After as is believed."""
    asked = error.retry_after or 0
    return DOUBTING_PAUSE_SECONDS if asked > LONGEST_BELIEVED_SECONDS else asked
