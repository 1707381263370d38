"""A model call. It may take several Generate calls, and in each of those the router may try several models."""

import asyncio
from contextlib import aclosing, suppress

from runyard.ext import Reply, RunFailed
from runyard.kit.errors import Outage, RunyardError
from runyard.kit.ids import derived_id
from runyard.kit.retry import patiently
from runyard.orchestrator.steps.base import RunStep
from runyard.orchestrator.steps.spending import Meter
from runyard.orchestrator.steps.totals import Said
from runyard.v1 import router_pb2 as router
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import Error, Usage
from runyard.v1.run_pb2 import ModelFinished, ModelSpending, ModelStarted, RunEvent, TextDiscarded

INTERRUPTED = Error(reason="INTERRUPTED", message="the call was dropped as the run ended or was handed over")
OWNER_LOST = Error(reason="OWNER_LOST", message="the replica that made this call stopped")
CUT = Error(reason="ALLOWANCE_EXCEEDED", message="the answer was cut by the run's token or cost limit")
FREELY_REPEATED = 2


class _AllowanceSpent(Exception):
    pass


class ModelStep(RunStep):
    # Of a Generate call whose end the log lacks: how it began, and what it is charged if that end never comes.
    open_call: ModelStarted | None = None
    at_stake: Usage | None = None
    # Attempts that broke off after output that is paid for.
    paid_failures = 0
    _outcome: LogEntry | None = None
    _models_tried: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        return self._outcome is not None

    def apply(self, entry: LogEntry) -> None:
        event, totals = entry.event, self.means.totals
        if event.HasField("model_started"):
            self.open_call, self.at_stake = event.model_started, event.model_started.at_stake
        elif event.HasField("model_spending"):
            self.at_stake = event.model_spending.at_stake
        elif event.HasField("model_failed"):
            totals.spend(self.place.agent, event.model_failed.usage)
            self._tried(event.model_failed.model)
            self.paid_failures += event.model_failed.usage.output_tokens > 0
            self.at_stake = self.open_call and self.open_call.at_stake
        elif event.HasField("model_finished"):
            finished = event.model_finished
            totals.spend(self.place.agent, finished.usage)
            totals.activity(self.place.agent).steps += 1
            totals.model = finished.model
            self._tried(finished.model)
            totals.truncated |= finished.stop_reason == router.STOP_REASON_LENGTH and not finished.aside
            if not (finished.aside or self.place.scope):
                totals.exchange.append(Said(entry.messages[0]))
        if entry.ends_call or event.HasField("run_delayed"):
            self.open_call = self.at_stake = None
        if entry.final or event.HasField("model_finished"):
            self._outcome = entry

    def _tried(self, model: str) -> None:
        if model and model not in self._models_tried:
            self.means.totals.failovers += bool(self._models_tried)
            self._models_tried += (model,)

    def taken_over(self) -> None:
        if self.open_call:
            self.record(RunEvent(text_discarded=TextDiscarded()))
            self.record_failure(router.AttemptFailed(error=OWNER_LOST, usage=self.at_stake), ends_call=True)

    def record_failure(
        self,
        failure: router.AttemptFailed,
        fitting: router.Fitting | None = None,
        *,
        ends_call: bool,
        final: bool = False,
    ) -> None:
        self.record(LogEntry(event=RunEvent(model_failed=failure), fitting=fitting, ends_call=ends_call, final=final))

    async def generate(self, request: router.GenerateRequest, aside: bool) -> None:
        request.call_id = derived_id("call", self.means.run.row.id, self.place.key)
        await _Generation(self, request, aside).run()

    def reply(self) -> Reply:
        entry = self._outcome
        assert entry
        if entry.final:
            raise RunFailed(entry.event.model_failed.error.reason, entry.event.model_failed.error.message)
        finished = entry.event.model_finished
        if finished.stop_reason == router.STOP_REASON_REFUSAL:
            raise RunFailed("MODEL_REFUSED", f"{finished.model} refused to answer. {finished.text[:500]}".strip())
        if finished.stop_reason == router.STOP_REASON_LENGTH and not (finished.text or finished.tool_calls):
            raise RunFailed("OUTPUT_LIMIT", f"{finished.model} reached its output limit before it gave any answer")
        return Reply(entry.messages[0], finished.text, finished.tool_calls, finished.model, finished.usage)


class _Generation:
    """The work of a step. It holds the request, which is large and must not live as long as the step does."""

    def __init__(self, step: ModelStep, request: router.GenerateRequest, aside: bool) -> None:
        self._step, self._means, self._request, self._aside = step, step.means, request, aside
        self._worst_case = Usage()
        self._had_all_that_was_left = False
        self._meter = Meter(request)

    async def run(self) -> None:
        means, step = self._means, self._step
        try:
            if means.budget.limited:
                self._worst_case = await means.call(means.peers.router.EstimateCall, self._request)
            with suppress(_AllowanceSpent):
                return await self._until_answered(self._worst_case)
            # A failover can use up one attempt's worst case while the run still has room.
            if not self._had_all_that_was_left:
                with suppress(_AllowanceSpent):
                    return await self._until_answered(None)
            await means.run.fail(*means.budget.exhausted(self._worst_case))
        except RunyardError as error:
            failure = router.AttemptFailed(error=Error(reason=error.reason, message=error.message))
            step.record_failure(failure, ends_call=True, final=True)
        except asyncio.CancelledError:
            if step.open_call:
                self._failed(router.AttemptFailed(error=INTERRUPTED, usage=self._meter.spent()), ends_call=True)
            raise

    async def _until_answered(self, reservation: Usage | None) -> None:
        await self._means.despite_trouble(lambda: patiently(lambda: self._call(reservation)), self._step)

    async def _call(self, reservation: Usage | None) -> None:
        means, step = self._means, self._step
        async with means.budget.reserve(reservation) as (allowance, self._had_all_that_was_left):
            self._request.allowance.CopyFrom(allowance)
            started = ModelStarted(allowance=allowance, aside=self._aside)
            if means.budget.limited:
                started.at_stake.CopyFrom(self._meter.first_stake(self._worst_case))
            # While the router is down, one event serves for all the tries.
            if step.open_call != started:
                entry = LogEntry(event=RunEvent(model_started=started))
                means.requests.write(self._request, entry, step.place.scope, means.run.log.entries)
                step.record(entry)
            try:
                with self._meter.ticking(self._raise_stake if means.budget.limited else None):
                    await self._stream()
            except RunyardError as error:
                if attempt := self._meter.attempt:
                    broken = Error(reason=error.reason, message=error.message)
                    failure = router.AttemptFailed(model=attempt.model, error=broken, usage=self._meter.spent())
                    self._failed(failure, ends_call=True)
                if error.reason == "ALLOWANCE_EXCEEDED":
                    raise _AllowanceSpent from None
                if error.reason == "QUOTA_HELD":  # Other calls hold the money, and will spend far less of it.
                    raise Outage(error.reason, error.message) from None
                if error.is_provider_trouble and step.paid_failures > FREELY_REPEATED:
                    # An answer that always breaks off would otherwise be paid for every few seconds.
                    doubling = 2 ** min(step.paid_failures - FREELY_REPEATED, 8)
                    error.retry_after = max(error.retry_after or 0, doubling)
                raise

    async def _stream(self) -> None:
        means, place, meter = self._means, self._step.place, self._meter
        stream = means.peers.stream(means.caller, means.peers.router.Generate, self._request)
        limited = means.budget.limited
        async with means.run.reaching_out(), aclosing(stream) as replies:
            async for reply in replies:
                match reply.WhichOneof("event"):
                    case "text":
                        if not self._aside:
                            # Text must not overtake the event that discards the last attempt's.
                            if not meter.characters:
                                await means.run.log.flush()
                            means.live_text.text(place.key, place.agent, reply.text, meter.characters)
                        meter.characters += len(reply.text)
                    case "attempt_started":
                        meter.start(attempt := reply.attempt_started)
                        if attempt.HasField("shortening"):
                            self._step.record(RunEvent(request_shortened=attempt.shortening))
                    case "hidden_output_tokens":
                        meter.hidden_tokens = reply.hidden_output_tokens
                    case "attempt_failed":
                        self._failed(reply.attempt_failed, ends_call=False)
                    case "completion":
                        return self._finished(reply.completion)
                if limited:
                    self._raise_stake()
        raise Outage("PEER_UNAVAILABLE", "the router's stream ended early")

    @property
    def _fitting(self) -> router.Fitting | None:
        return self._meter.attempt.fitting if self._meter.attempt else None

    def _raise_stake(self) -> None:
        if self._step.at_stake and (stake := self._meter.stake_above(self._step.at_stake)):
            self._step.record(RunEvent(model_spending=ModelSpending(at_stake=stake)))

    def _failed(self, failure: router.AttemptFailed, *, ends_call: bool) -> None:
        said = self._means.live_text.end_text(self._step.place.key)
        if self._meter.characters and not self._aside:
            self._step.record(RunEvent(text_discarded=TextDiscarded(text=said if self._means.run.ending else "")))
        self._step.record_failure(failure, self._fitting, ends_call=ends_call)
        self._meter.stop(failure.usage)

    def _finished(self, completion: router.Completion) -> None:
        if completion.stop_reason == router.STOP_REASON_ALLOWANCE:
            self._failed(router.AttemptFailed(error=CUT, usage=completion.usage), ends_call=True)
            raise _AllowanceSpent
        self._means.live_text.end_text(self._step.place.key)
        parts = completion.message.parts
        finished = ModelFinished(
            text="".join(part.text for part in parts) or completion.refusal,
            model=completion.model,
            usage=completion.usage,
            tool_calls=[part.tool_call for part in parts if part.HasField("tool_call")],
            stop_reason=completion.stop_reason,
            aside=self._aside,
        )
        self._step.record(
            LogEntry(
                event=RunEvent(model_finished=finished),
                messages=[completion.message],
                fitting=self._fitting,
                ends_call=True,
            )
        )
