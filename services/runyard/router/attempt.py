"""One try at one model."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from cachetools import TTLCache
from opentelemetry.trace import Span, SpanKind

from runyard.ext import Fault, ModelCall, ModelClient, ProviderError
from runyard.kit.identity import Caller
from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.kit.sharing import offload
from runyard.kit.sql import column_text
from runyard.kit.telemetry import Tracer
from runyard.kit.tokens import estimate_input
from runyard.router.allowance import ALLOWANCE, is_limited, reserve
from runyard.router.attached import Attached
from runyard.router.breakers import Breakers
from runyard.router.holds import Hold, Holds
from runyard.router.metrics import Metrics
from runyard.router.models import Model, Models
from runyard.router.outbox import HiddenOutput, LiveText, MaskedText, Outbox
from runyard.router.prepared import Prepared, reworded
from runyard.router.prices import FREE, MILLION
from runyard.router.quotas import Quotas, exceeded
from runyard.router.redaction import Redaction
from runyard.router.silence import Silence
from runyard.v1.message_pb2 import Error, Usage
from runyard.v1.router_pb2 import (
    STOP_REASON_ALLOWANCE,
    STOP_REASON_END,
    STOP_REASON_LENGTH,
    STOP_REASON_REFUSAL,
    STOP_REASON_TOOL_CALLS,
    AttemptFailed,
    AttemptStarted,
    Completion,
    Fitting,
    GenerateRequest,
    GenerateResponse,
    StopReason,
)

if TYPE_CHECKING:
    from runyard.router.pii import Redactor

log = logging.getLogger(__name__)

MAX_MESSAGE_LENGTH = 400
OLLAMA_FINGERPRINT = "fp_ollama"
SMALLEST_WINDOW = 512
MISTAKES = (
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    TypeError,
    ValueError,
)
STOPPED = Error(reason="SHUTTING_DOWN", message="the router stopped before the model had finished")
BROKE = Error(reason="INTERNAL", message="an internal error; the router's log has the cause")


@dataclass(frozen=True)
class Shared:
    """What all calls to a router have in common."""

    models: Models
    breakers: Breakers
    holds: Holds
    quotas: Quotas
    metrics: Metrics
    tracer: Tracer
    redaction: Redaction
    attached: Attached
    retries: int | None
    # Each is a model, an output schema that its API has refused, and whether tools were offered with it.
    refused_schemas: TTLCache[tuple[str, int, bool], bool] = field(default_factory=lambda: TTLCache(1024, 86400))


class Attempt:
    def __init__(
        self,
        shared: Shared,
        model: Model,
        request: GenerateRequest,
        caller: Caller,
        outbox: Outbox,
        flowing: Callable[[], None],
    ) -> None:
        """`flowing` is called while a long answer keeps coming."""
        self._flowing = flowing
        self._shared, self._model, self._request, self._caller, self._outbox = shared, model, request, caller, outbox
        self._redactor: Redactor | None = None
        self._limited_by = ""
        self.usage = Usage()
        # The estimated size of a request that went out and failed.
        self.sent_tokens = 0

    async def run(self, fitting: Fitting, counted: bool) -> Completion:
        """However it ends, an attempt that has started tells the caller what it spent."""
        shared, model, quotas = self._shared, self._model, self._shared.quotas
        request, self._redactor = await shared.redaction.of_request(reworded(self._request, fitting), self._caller)
        prepared = Prepared(model, request, limited=is_limited(request.allowance, quotas), room=fitting.room)
        client = await shared.models.client(model)
        text = MaskedText(self._outbox, self._redactor) if self._redactor else LiveText(self._outbox)
        call = ModelCall(model.id, prepared.request, text.write, self.usage, context_window=model.window)
        hold = Hold(self._caller, request.agent, model.name, 0 if counted else 1, partial(self._so_far, call, text))
        started = False
        try:
            self._limited_by = await reserve(prepared, request.allowance, quotas, hold)
            shared.holds.keep(hold)
            fitting.checksum = prepared.checksum()
            async with shared.attached.loaded(prepared.request, self._caller):
                self._announce(prepared, fitting)
                started = True
                with shared.tracer.span(f"chat {model.id}", kind=SpanKind.CLIENT) as span:
                    return await self._send(client, call, text, prepared, span)
        except ProviderError as error:
            self._report(Error(reason=error.reason, message=str(error)))
            if error.fault is Fault.CUT_OFF and self._limited_by in quotas.limits:
                raise exceeded(self._limited_by, quotas.limits[self._limited_by]) from None
            raise
        except BaseException as error:
            if started:  # If it was the caller who cancelled, nobody reads this.
                self._report(STOPPED if isinstance(error, asyncio.CancelledError) else BROKE)
            raise
        finally:
            text.close()
            await shared.holds.settle(hold, self.usage)

    def _announce(self, prepared: Prepared, fitting: Fitting) -> None:
        fitting.model, fitting.context_window = self._model.name, self._model.known_window or 0
        fitting.max_output_tokens = prepared.request.settings.max_output_tokens
        price = (self._model.tariff or FREE).at(0)
        started = AttemptStarted(
            model=self._model.name,
            input_token_usd=price.input / MILLION,
            output_token_usd=price.output / MILLION,
            unpriced=self._model.tariff is None,
            shortening=prepared.shortening,
            fitting=fitting,
        )
        self._outbox.send(GenerateResponse(attempt_started=started))

    def _report(self, error: Error) -> None:
        failed = AttemptFailed(model=self._model.name, error=error, usage=self.usage)
        self._outbox.send(GenerateResponse(attempt_failed=failed))

    async def _send(
        self, client: ModelClient, call: ModelCall, text: LiveText, prepared: Prepared, span: Span
    ) -> Completion:
        started, outcome, billed = time.monotonic(), "CANCELLED", True
        limited = self._request.allowance.ListFields()
        hidden = HiddenOutput(self._outbox, lambda: _output_tokens(call, call.unwritten)) if limited else None
        try:
            silence = Silence(self._model.endpoint, lambda: text.characters + call.unwritten, self._flowing)
            answer = await silence.bound(client.generate(call))
            if call.fingerprint == OLLAMA_FINGERPRINT and estimate_input(call.request) > SMALLEST_WINDOW:
                await self._check_uncut(call)
            completion = self._whole(answer, prepared)
            await text.finish()
            if self._redactor:
                completion = await offload(self._redactor.finish, completion)
            outcome = "OK"
            span.set_attribute("gen_ai.response.finish_reasons", [_word(completion.stop_reason)])
        except Exception as cause:
            fault = _fault_of(cause)
            outcome, billed, self.sent_tokens = fault.value, fault is Fault.MALFORMED, estimate_input(call.request)
            raise self._readable(cause) from None
        finally:
            text.close()
            if hidden:
                hidden.close()
            self._count(call, text.characters + call.unwritten, billed)
            first_token = text.first_sent_at and text.first_sent_at - started
            self._shared.metrics.record(self._model, outcome, self.usage, first_token)
            self._describe(span)
        completion.usage.CopyFrom(self.usage)
        return completion

    async def _check_uncut(self, call: ModelCall) -> None:
        """A server may show itself to be Ollama only by its answer, which is void if the prompt did not fit."""
        models = self._shared.models
        models.served_windows.note_ollama(self._model.endpoint)
        window = (await models.as_served(self._model, load=True)).window
        if window < min(self._model.window, estimate_input(call.request)):
            raise ProviderError(Fault.TOO_LONG, f"Ollama gives it a context window of only {window} tokens")

    def _whole(self, answer: Completion, prepared: Prepared) -> Completion:
        message, stop = prepared.restore(answer.message), answer.stop_reason
        spoken = [part for part in message.parts if not part.HasField("tool_call")]
        has_calls = len(spoken) < len(message.parts)
        if stop not in (STOP_REASON_LENGTH, STOP_REASON_REFUSAL):
            stop = STOP_REASON_TOOL_CALLS if has_calls else STOP_REASON_END
        elif stop == STOP_REASON_LENGTH and self._limited_by == ALLOWANCE:
            stop = STOP_REASON_ALLOWANCE
        elif stop == STOP_REASON_LENGTH and (has_calls or self._limited_by):
            what = "a tool call" if has_calls else "its answer"
            raise ProviderError(Fault.CUT_OFF, f"it reached its output limit (max_output_tokens) inside {what}")
        if stop != STOP_REASON_TOOL_CALLS:
            del message.parts[:]
            message.parts.extend(spoken)
        return Completion(message=message, model=self._model.name, stop_reason=stop, refusal=answer.refusal)

    def _readable(self, cause: Exception) -> ProviderError:
        """The failure with no secret in its message, which callers see and runs keep."""
        if not isinstance(cause, ProviderError):
            log.error("the adapter for %s failed", self._model.name, exc_info=cause)
            cause = ProviderError(_fault_of(cause), f"its adapter raised {type(cause).__name__}; see the router's log")
        message, endpoint = column_text(str(cause)), self._model.endpoint
        for secret in (endpoint.api_key, *endpoint.headers.values()):
            if secret and len(secret) >= 8:
                message = message.replace(secret, "[secret]")
        return cause.saying(message[:MAX_MESSAGE_LENGTH])

    def _so_far(self, call: ModelCall, text: LiveText) -> tuple[Usage, Usage]:
        read = Usage(input_tokens=estimate_input(call.request), unpriced=self._model.tariff is None)
        written = Usage(output_tokens=_output_tokens(call, text.characters + call.unwritten))
        tariff = self._model.tariff or FREE
        read.cost_usd, written.cost_usd = tariff.cost(read), tariff.cost(written)
        return read, written

    def _count(self, call: ModelCall, characters: int, billed: bool) -> None:
        """Estimates what the provider did not report. An attempt that failed before any output is free."""
        usage = self.usage
        if characters and not usage.output_tokens:
            usage.output_tokens, usage.estimated = _output_tokens(call, characters), True
        if (billed or usage.output_tokens) and not usage.input_tokens:
            usage.input_tokens, usage.estimated = estimate_input(call.request), True
        usage.input_tokens = max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens)
        usage.cost_usd = self._model.tariff.cost(usage) if self._model.tariff else 0
        usage.unpriced = self._model.tariff is None and usage.input_tokens > 0

    def _describe(self, span: Span) -> None:
        if span.is_recording():
            span.set_attributes(
                {
                    "gen_ai.operation.name": "chat",
                    "gen_ai.provider.name": self._model.endpoint.name,
                    "gen_ai.request.model": self._model.id,
                    "gen_ai.usage.input_tokens": self.usage.input_tokens,
                    "gen_ai.usage.output_tokens": self.usage.output_tokens,
                    "gen_ai.usage.cache_read.input_tokens": self.usage.cache_read_tokens,
                    "gen_ai.usage.cache_creation.input_tokens": self.usage.cache_write_tokens,
                    "runyard.cost_usd": self.usage.cost_usd,
                }
            )


def _fault_of(cause: Exception) -> Fault:
    """What else a client lets escape is most likely its network library's, and may pass."""
    if isinstance(cause, ProviderError):
        return cause.fault
    return Fault.BROKEN if isinstance(cause, MISTAKES) else Fault.UNAVAILABLE


def _output_tokens(call: ModelCall, characters: int) -> int:
    guess = math.ceil(characters / BYTES_PER_TOKEN)
    return min(guess, call.request.settings.max_output_tokens or guess)


def _word(stop_reason: StopReason.ValueType) -> str:
    return StopReason.Name(stop_reason).removeprefix("STOP_REASON_").lower()
