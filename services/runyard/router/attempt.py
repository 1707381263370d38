"""One try at one model."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from opentelemetry.trace import Span, SpanKind

from runyard.ext import Fault, ModelCall, ModelClient, ProviderError
from runyard.kit.identity import Caller
from runyard.kit.node import Node
from runyard.kit.text import column_text
from runyard.router.breakers import Breakers
from runyard.router.budget import Budget
from runyard.router.catalog import Catalog, Model
from runyard.router.metrics import Metrics
from runyard.router.outbox import LiveText, Outbox
from runyard.router.portable import Portable
from runyard.router.quotas import Hold, Quotas, exceeded
from runyard.router.tokens import BYTES_PER_TOKEN, estimate_input
from runyard.router.usage import usage_row
from runyard.router.window import fit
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
    GenerateRequest,
    GenerateResponse,
    StopReason,
)

if TYPE_CHECKING:
    from runyard.router.pii import Redactor

log = logging.getLogger(__name__)

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
ANSWER_ROOM_TOKENS = 4096
MAX_MESSAGE_LENGTH = 400


@dataclass(frozen=True)
class Shared:
    """What all calls to a router have in common."""

    node: Node
    catalog: Catalog
    breakers: Breakers
    quotas: Quotas
    metrics: Metrics


class Attempt:
    def __init__(self, shared: Shared, model: Model, request: GenerateRequest, caller: Caller, outbox: Outbox) -> None:
        self._shared, self._model, self._request, self._caller, self._outbox = shared, model, request, caller, outbox
        self._redactor: Redactor | None = None
        self.usage = Usage()
        # The estimated size of the request, once it has gone out.
        self.sent_tokens = 0

    async def run(self, room: int | None, counted: bool) -> Completion:
        """`room` is for the input, where the provider has shown that its window is smaller than was thought."""
        model, quotas = self._model, self._shared.quotas
        if self._request.redact_pii:
            await asyncio.to_thread(self._redact)
        portable = Portable(self._fitted(room), model.endpoint.name, model.id)
        self._check_attachments(portable.request)
        budget = Budget(model, portable.request, self._request.allowance, quotas)
        client = await self._shared.catalog.client(model)
        hold = Hold(self._caller, calls=0 if counted else 1)
        try:
            await budget.reserve(hold)
            self._outbox.send(
                GenerateResponse(attempt_started=AttemptStarted(model=model.name, reserved=budget.reserved))
            )
            if budget.reserved:
                await self._outbox.delivered()
            with self._shared.node.tracer.span(f"chat {model.id}", kind=SpanKind.CLIENT) as span:
                return await self._send(client, portable, budget, span)
        except ProviderError as error:
            failure = Error(reason=error.fault.value, message=str(error))
            self._outbox.send(
                GenerateResponse(attempt_failed=AttemptFailed(model=model.name, error=failure, usage=self.usage))
            )
            if error.fault is Fault.CUT_OFF and budget.limited_by:
                raise exceeded(budget.limited_by, quotas.limits[budget.limited_by]) from None
            raise
        finally:
            spent = usage_row(self._caller, self._request.agent, model.name, hold.calls, self.usage)
            await quotas.settle(hold, spent if self.usage.input_tokens else None)

    def _redact(self) -> None:
        self._redactor = import_module("runyard.router.pii").Redactor(self._shared.node.tokens.key("pii"), self._caller)
        self._request = self._redactor.redact_request(self._request)

    def _fitted(self, room: int | None) -> GenerateRequest:
        model, request = self._model, self._request
        answer = min(request.settings.max_output_tokens or ANSWER_ROOM_TOKENS, model.window // 4)
        if fitted := fit(request, room or model.window - answer):
            return fitted
        if room or model.known_window:
            window = "its context window" if room else f"its context window of {model.window} tokens"
            message = f"the request, of about {estimate_input(request)} tokens, cannot be shortened to fit {window}"
            raise ProviderError(Fault.TOO_LONG, message)
        return request  # The window was a guess, so the provider decides.

    def _check_attachments(self, request: GenerateRequest) -> None:
        for attachment in (
            p.attachment for message in request.messages for p in message.parts if p.HasField("attachment")
        ):
            if not (self._model.provider.attachments and self._model.limits.attachments):
                raise ProviderError(Fault.REJECTED, f"it cannot take attachments, such as {attachment.name!r}")
            if attachment.media_type not in MEDIA_TYPES:
                message = f"attachment {attachment.name!r} is {attachment.media_type}, not {' or '.join(MEDIA_TYPES)}"
                raise ProviderError(Fault.REJECTED, message)

    async def _send(self, client: ModelClient, portable: Portable, budget: Budget, span: Span) -> Completion:
        text = LiveText(self._outbox, self._redactor)
        call = ModelCall(self._model.id, portable.request, text.write, self.usage)
        started, outcome, billed = time.monotonic(), "CANCELLED", True
        try:
            completion = self._whole(await client.generate(call), portable, budget)
            outcome = "OK"
            span.set_attribute("gen_ai.response.finish_reasons", [_word(completion.stop_reason)])
        except Exception as cause:
            error = self._readable(cause)
            outcome, billed, self.sent_tokens = error.fault.value, False, estimate_input(portable.request)
            raise error from None
        finally:
            text.close(whole=outcome == "OK")
            self._count(call, text.characters + call.unwritten, billed)
            first_token = text.first_sent_at and text.first_sent_at - started
            self._shared.metrics.record(self._model, outcome, self.usage, first_token)
            self._describe(span)
        completion.usage.CopyFrom(self.usage)
        return completion

    def _whole(self, answer: Completion, portable: Portable, budget: Budget) -> Completion:
        message, stop = portable.restore(answer.message), answer.stop_reason
        spoken = [part for part in message.parts if not part.HasField("tool_call")]
        has_calls = len(spoken) < len(message.parts)
        if stop not in (STOP_REASON_LENGTH, STOP_REASON_REFUSAL):
            stop = STOP_REASON_TOOL_CALLS if has_calls else STOP_REASON_END
        elif stop == STOP_REASON_LENGTH and budget.limited_by == "allowance":
            stop = STOP_REASON_ALLOWANCE
        elif stop == STOP_REASON_LENGTH and (has_calls or budget.limited_by):
            what = "a tool call" if has_calls else "its answer"
            raise ProviderError(Fault.CUT_OFF, f"it reached its output limit (max_output_tokens) inside {what}")
        if stop != STOP_REASON_TOOL_CALLS:
            del message.parts[:]
            message.parts.extend(spoken)
        refusal = answer.refusal
        if self._redactor:
            message, refusal = self._redactor.finish(message), self._redactor.redact(refusal)
        return Completion(message=message, model=self._model.name, stop_reason=stop, refusal=refusal)

    def _readable(self, cause: Exception) -> ProviderError:
        """The failure with no secret in its message, which callers see and runs keep."""
        if not isinstance(cause, ProviderError):
            log.error("the adapter for %s failed", self._model.name, exc_info=cause)
            cause = ProviderError(Fault.UNAVAILABLE, f"its adapter raised {type(cause).__name__}; see the router's log")
        message, endpoint = column_text(str(cause)), self._model.endpoint
        for secret in (endpoint.api_key, *endpoint.headers.values()):
            if secret and len(secret) >= 8:
                message = message.replace(secret, "[secret]")
        return ProviderError(cause.fault, message[:MAX_MESSAGE_LENGTH], cause.retry_after)

    def _count(self, call: ModelCall, characters: int, billed: bool) -> None:
        """Estimates what the provider did not report. An attempt that failed before any output is free."""
        usage = self.usage
        if characters and not usage.output_tokens:
            guess = math.ceil(characters / BYTES_PER_TOKEN)
            usage.output_tokens, usage.estimated = min(guess, call.request.settings.max_output_tokens or guess), True
        if (billed or usage.output_tokens) and not usage.input_tokens:
            usage.input_tokens, usage.estimated = estimate_input(call.request), True
        usage.input_tokens = max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens)
        usage.cost_usd = self._model.tariff.cost(usage) if self._model.tariff else 0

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


def _word(stop_reason: StopReason.ValueType) -> str:
    return StopReason.Name(stop_reason).removeprefix("STOP_REASON_").lower()
