"""Tries a call's models in order until one answers."""

import asyncio
import logging
import random
import re
from collections import Counter
from functools import partial

from runyard.ext import Fault, ProviderError
from runyard.kit.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, RunyardError, Unavailable
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.router.attempt import Attempt, Shared
from runyard.router.breakers import PASSING, REST_SECONDS, WHOLE_PROVIDER, Call, Rest, wait_after
from runyard.router.models import Model
from runyard.router.outbox import Outbox
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import Completion, Fitting, GenerateRequest, GenerateResponse

log = logging.getLogger(__name__)

# For a caller that does not come back by itself.
RETRIES = 5
FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 8
PATIENCE_SECONDS = 60
# How often a request that the provider finds too long is halved.
MAX_SHRINKS = 5
# How often a model is asked again after output that its provider could not read.
MAX_CORRECTIONS = 2
ABOUT_A_SCHEMA = re.compile(r"schema|format|grammar|output_config|structured|json|optional param|union", re.I)

ERROR_OF: dict[Fault, type[RunyardError]] = {
    Fault.REJECTED: InvalidArgument,
    Fault.TOO_LONG: InvalidArgument,
    Fault.RATE_LIMITED: ResourceExhausted,
    Fault.UNAVAILABLE: Unavailable,
}


class Failover:
    def __init__(self, shared: Shared, request: GenerateRequest, caller: Caller, outbox: Outbox) -> None:
        self._shared, self._request, self._caller, self._outbox = shared, request, caller, outbox
        self._call, self._has_id = Call.of(caller, request.call_id or new_id("call")), bool(request.call_id)
        request.ClearField("call_id")
        # Copies, since an error's traceback would hold this object, and with it the request, in a cycle.
        self._failures: dict[str, ProviderError] = {}
        self._tries: Counter[str] = Counter()
        self._retries = 0
        self._patience: float = PATIENCE_SECONDS
        self._counted = False
        self._ending_rest: asyncio.Task[None] | None = None

    async def run(self, models: list[Model]) -> None:
        breakers = self._shared.breakers
        while True:
            model = await self._next(models, await breakers.rests(models))
            try:
                completion = await self._try(model)
            except ProviderError as error:
                log.warning("a model call failed", extra={"model": model.name, "reason": error.reason})
                self._failures[model.name] = error.saying(str(error))
                await breakers.failed(model, error, self._call)
                if error.fault in WHOLE_PROVIDER:
                    models = [other for other in models if other.endpoint is not model.endpoint]
                elif error.fault not in PASSING:
                    models = [other for other in models if other is not model]
                continue
            await breakers.answered(model)
            return self._outbox.send(GenerateResponse(completion=completion))

    async def _next(self, models: list[Model], rests: dict[str, Rest]) -> Model:
        """The first untried model that is not resting, or that is due a probe."""
        for model in models:
            rest = rests.get(model.name)
            if not (self._tries[model.name] or (rest and await self._shared.breakers.probe(model, rest, needed=False))):
                return model
        if not models:
            raise self._gave_up(None)
        if self._has_id and self._shared.retries is None:
            return await self._probe_or_send_away(models, rests)
        return await self._wait_and_retry(models, rests)

    async def _probe_or_send_away(self, models: list[Model], rests: dict[str, Rest]) -> Model:
        breakers, waits = self._shared.breakers, {}
        can_pass = [model for model in models if self._tries[model.name] or Fault(rests[model.name].reason) in PASSING]
        if not can_pass:
            return models[0]  # Its key or name may have been put right, and if not the caller must know now.
        for model in models:
            rest, failure = rests.get(model.name), self._failures.get(model.name)
            if failure:
                waits[model.name] = max(wait_after(failure), rest.demanded_wait if rest else 0)
            elif wait := await breakers.probe(model, rests[model.name], needed=True):
                waits[model.name] = wait
            else:
                return model
        for model in can_pass:
            self._failures[model.name] = self._failures.get(model.name) or rests[model.name].as_error(self._call)
        soonest = min(can_pass, key=lambda model: waits[model.name])
        raise self._gave_up(breakers.turn_to_return(soonest, waits[soonest.name]))

    async def _wait_and_retry(self, models: list[Model], rests: dict[str, Rest]) -> Model:
        """A model is tried despite its rest, though never before the time that its provider asked for."""
        waits = {model.name: rests[model.name].demanded_wait if model.name in rests else 0 for model in models}
        model = min(models, key=lambda each: (waits[each.name] > self._patience, self._tries[each.name]))
        wait, most = waits[model.name], RETRIES if self._shared.retries is None else self._shared.retries
        if wait > self._patience or (self._tries[model.name] and self._retries >= most):
            failure = self._failures.get(model.name) or rests[model.name].as_error(self._call)
            self._failures[model.name] = failure
            # A retry delay would tell a run to wait on, beyond `model_retries`.
            raise self._gave_up(None if self._has_id else failure.retry_after or wait or REST_SECONDS[failure.fault])
        if self._tries[model.name]:
            backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(self._retries, 10), LONGEST_BACKOFF_SECONDS)
            wait = max(wait, wait_after(self._failures[model.name]), backoff * random.uniform(0.5, 1))
            self._retries += 1
        self._patience = max(0, self._patience - wait)
        await asyncio.sleep(wait)
        return model

    def _end_rest(self, model: Model) -> None:
        """An answer may take minutes, and those who wait for its model need not see its end."""
        self._ending_rest = self._ending_rest or asyncio.create_task(self._shared.breakers.answered(model))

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
            attempt = Attempt(shared, model, request, self._caller, self._outbox, partial(self._end_rest, model))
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

    def _gave_up(self, retry_after: float | None) -> RunyardError:
        """Has the status of the first failure, or with a time to retry, of the first that may pass."""
        failures = list(self._failures.values())
        first = next((each for each in failures if retry_after is not None and each.fault in PASSING), failures[0])
        message = "; ".join(f"{name} failed: {error}" for name, error in self._failures.items())
        return ERROR_OF.get(first.fault, FailedPrecondition)(first.reason, message, retry_after=retry_after)


def _blames_schema(error: ProviderError) -> bool:
    return error.fault is Fault.REJECTED and bool(ABOUT_A_SCHEMA.search(str(error)))
