"""Tries a call's models in order until one answers."""

import asyncio
import logging
import random
import re
import time
from collections import Counter

from runyard.ext import Fault, ProviderError
from runyard.kit.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, RunyardError, Unavailable
from runyard.kit.identity import Caller
from runyard.router.attempt import Attempt, Shared
from runyard.router.breakers import REST_SECONDS, WHOLE_PROVIDER, Rest
from runyard.router.models import Model
from runyard.router.outbox import Outbox
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import Completion, Fitting, GenerateRequest, GenerateResponse

log = logging.getLogger(__name__)

FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 8
# The most that a call waits in all. A provider that asks for more is given up at once.
PATIENCE_SECONDS = 60
# How often a request that the provider finds too long is halved.
MAX_SHRINKS = 5
# How often a model is asked again after output that its provider could not read.
MAX_CORRECTIONS = 2
ABOUT_A_SCHEMA = re.compile(r"schema|format|grammar|output_config|structured|json|optional param|union", re.I)

PASSING = (Fault.UNAVAILABLE, Fault.RATE_LIMITED)
ERROR_OF: dict[Fault, type[RunyardError]] = {
    Fault.REJECTED: InvalidArgument,
    Fault.TOO_LONG: InvalidArgument,
    Fault.RATE_LIMITED: ResourceExhausted,
    Fault.UNAVAILABLE: Unavailable,
}


class Failover:
    def __init__(self, shared: Shared, request: GenerateRequest, caller: Caller, outbox: Outbox) -> None:
        self._shared, self._request, self._caller, self._outbox = shared, request, caller, outbox
        # Copies, since an error's traceback would hold this object, and with it the request, in a cycle.
        self._failures: dict[str, ProviderError] = {}
        self._tries: Counter[str] = Counter()
        self._retries = 0
        self._patience: float = PATIENCE_SECONDS
        self._counted = False

    async def run(self, models: list[Model]) -> None:
        breakers = self._shared.breakers
        while True:
            rests = await breakers.rests(models)
            model = await self._next(models, rests)
            try:
                completion = await self._try(model)
            except ProviderError as error:
                log.warning("a model call failed", extra={"model": model.name, "reason": error.reason})
                self._failures[model.name] = ProviderError(error.fault, str(error), error.retry_after)
                await breakers.trip(model, error)
                if error.fault in WHOLE_PROVIDER:
                    models = [other for other in models if other.endpoint is not model.endpoint]
                elif error.fault not in PASSING:
                    models = [other for other in models if other is not model]
                continue
            if model.name in rests:
                await breakers.reset(model)
            return self._outbox.send(GenerateResponse(completion=completion))

    async def _next(self, models: list[Model], rests: dict[str, Rest]) -> Model:
        """The first untried model that is not resting. Failing that, one is tried despite its rest, after a pause."""
        if fresh := [model for model in models if model.name not in rests and not self._tries[model.name]]:
            return fresh[0]
        waits = {name: rest.until - time.time() for name, rest in rests.items() if rest.demanded}
        for name, wait in waits.items():
            if wait > self._patience and name not in self._failures:
                self._failures[name] = ProviderError(Fault.RATE_LIMITED, f"it asked for a wait of {wait:.0f} s", wait)
        models = [model for model in models if waits.get(model.name, 0) <= self._patience]
        if not models:
            raise self._gave_up()
        model = min(models, key=lambda model: (self._tries[model.name], waits.get(model.name, 0)))
        wait = waits.get(model.name, 0)
        if self._tries[model.name]:
            if self._retries >= self._shared.retries:
                raise self._gave_up()
            backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(self._retries, 10), LONGEST_BACKOFF_SECONDS)
            wait = max(wait, backoff * random.uniform(0.5, 1))
            self._retries += 1
        self._patience = max(0, self._patience - wait)
        await asyncio.sleep(wait)
        return model

    async def _try(self, model: Model) -> Completion:
        """Where a failure shows how the request must change, the same model gets the changed one at once."""
        shared, request = self._shared, self._request
        self._tries[model.name] += 1
        model = await shared.models.as_served(model, load=True)
        schema = model.name, hash(request.output_schema_json), bool(request.tools)
        in_words = schema in shared.refused_schemas
        room: int | None = None
        too_long, mistake, shrinks, corrections = "", "", 0, 0
        while True:
            attempt = Attempt(shared, model, request, self._caller, self._outbox)
            try:
                completion = await attempt.run(
                    Fitting(room=room or 0, schema_in_words=in_words, mistake=mistake), self._counted
                )
            except ProviderError as error:
                self._charge(attempt.usage)
                if too_long and not attempt.sent_tokens:
                    # It can be cut no further, and the provider's own words say best why it must be.
                    raise ProviderError(Fault.TOO_LONG, too_long) from None
                if not attempt.sent_tokens:
                    raise
                if error.fault is Fault.TOO_LONG and shrinks < MAX_SHRINKS:
                    too_long, shrinks = str(error), shrinks + 1
                    model, room = await self._smaller(model, error, attempt.sent_tokens)
                elif error.fault is Fault.MALFORMED and corrections < MAX_CORRECTIONS:
                    mistake, corrections = str(error), corrections + 1
                elif request.output_schema_json and not in_words and _blames_schema(error):
                    in_words = True
                else:
                    raise
            else:
                if in_words:
                    shared.refused_schemas[schema] = True
                return completion

    async def _smaller(self, model: Model, error: ProviderError, sent_tokens: int) -> tuple[Model, int | None]:
        """The model with its real window if that explains the refusal, or else room for half as much."""
        models = self._shared.models
        if error.context_window and error.context_window < model.window:
            models.served_windows.note_window(model.endpoint, model.id, error.context_window)
        served = await models.as_served(model, load=True)
        explained = served.window < min(model.window, sent_tokens)
        return served, None if explained else max(sent_tokens // 2, 1)

    def _charge(self, usage: Usage) -> None:
        self._counted |= usage.input_tokens > 0
        allowance = self._request.allowance
        if allowance.HasField("tokens"):
            allowance.tokens = max(0, allowance.tokens - usage.input_tokens - usage.output_tokens)
        if allowance.HasField("cost_usd"):
            allowance.cost_usd = max(0, allowance.cost_usd - usage.cost_usd)

    def _gave_up(self) -> RunyardError:
        """Has the status of the first model's failure. It is never an Outage, which a run would wait out."""
        first = next(iter(self._failures.values()))
        message = "; ".join(f"{name} failed: {error}" for name, error in self._failures.items())
        retry_after = first.retry_after or REST_SECONDS[first.fault] if first.fault in PASSING else None
        return ERROR_OF.get(first.fault, FailedPrecondition)(first.reason, message, retry_after=retry_after)


def _blames_schema(error: ProviderError) -> bool:
    return error.fault is Fault.REJECTED and bool(ABOUT_A_SCHEMA.search(str(error)))
