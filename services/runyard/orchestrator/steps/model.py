"""A model call."""

import asyncio
from contextlib import aclosing, suppress

from runyard.ext import Reply, RunFailed
from runyard.kit.errors import Outage, RunyardError
from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.kit.retry import patiently
from runyard.orchestrator.steps.budget import tokens_of
from runyard.orchestrator.steps.state import LiveRun, Step
from runyard.v1 import router_pb2 as router
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import Error, Usage
from runyard.v1.run_pb2 import ModelFinished, ModelStarted, TextDiscarded

INTERRUPTED = Error(reason="INTERRUPTED", message="the call was dropped as the run ended or was handed over")
OWNER_LOST = Error(reason="OWNER_LOST", message="the replica that made this call stopped")


class _AllowanceSpent(Exception):
    pass


class ModelStep:
    """It may take several Generate calls, and in each of those the router may try several models."""

    def __init__(self, run: LiveRun, step: Step, request: router.GenerateRequest, aside: bool) -> None:
        self._run, self._step, self._request, self._aside = run, step, request, aside
        self._worst_case = Usage()
        self._had_all_that_was_left = False
        # Of the attempt in progress.
        self._attempt: router.AttemptStarted | None = None
        self._streamed = 0

    async def reply(self) -> Reply:
        step = self._step
        outcomes = step.recorded("model_finished") or [entry for entry in step.recorded("model_failed") if entry.final]
        entry = outcomes[0] if outcomes else await self._generate()
        if entry.final:
            raise RunFailed(entry.event.model_failed.error.reason, entry.event.model_failed.error.message)
        finished = entry.event.model_finished
        if finished.stop_reason == router.STOP_REASON_REFUSAL:
            raise RunFailed("MODEL_REFUSED", f"{finished.model} refused to answer. {finished.text[:500]}".strip())
        if finished.stop_reason == router.STOP_REASON_LENGTH and not (finished.text or finished.tool_calls):
            raise RunFailed("OUTPUT_LIMIT", f"{finished.model} reached its output limit before it gave any answer")
        return Reply(entry.messages[0], finished.text, finished.tool_calls)

    async def _generate(self) -> LogEntry:
        run = self._run
        try:
            if run.budget.limited:
                self._worst_case = await run.call(run.node.peers.router.EstimateCall, self._request)
            with suppress(_AllowanceSpent):
                return await patiently(lambda: self._call(self._worst_case))
            # A failover can use up one attempt's worst case while the run still has room.
            if not self._had_all_that_was_left:
                with suppress(_AllowanceSpent):
                    return await patiently(lambda: self._call(None))
            await run.fail(*run.budget.exhausted(self._worst_case))
        except RunyardError as error:
            failure = router.AttemptFailed(error=Error(reason=error.reason, message=error.message))
            return self._step.append({"final": True, "ends_call": True}, model_failed=failure)
        except asyncio.CancelledError:
            if _open_call(self._step):
                self._failed(router.AttemptFailed(error=INTERRUPTED, usage=self._estimate()), ends_call=True)
            raise

    async def _call(self, reservation: Usage | None) -> LogEntry:
        async with self._run.budget.reserve(reservation) as (allowance, self._had_all_that_was_left):
            self._request.allowance.CopyFrom(allowance)
            started = ModelStarted(allowance=allowance, aside=self._aside)
            # While the router is down, one event serves for all the tries.
            if [entry.event.model_started for entry in _open_call(self._step)] != [started]:
                self._step.append(model_started=started)
            try:
                return await self._stream()
            except RunyardError as error:
                if self._attempt:
                    broken = Error(reason=error.reason, message=error.message)
                    usage = _unaccounted(self._step)
                    self._failed(
                        router.AttemptFailed(model=self._attempt.model, error=broken, usage=usage), ends_call=True
                    )
                if error.reason == "ALLOWANCE_EXCEEDED":
                    raise _AllowanceSpent from None
                if error.reason == "QUOTA_HELD":  # Other calls hold the money, and will spend far less of it.
                    raise Outage(error.reason, error.message) from None
                raise

    async def _stream(self) -> LogEntry:
        run, peers = self._run, self._run.node.peers
        async with (
            run.reaching_out(),
            aclosing(peers.stream(run.caller, peers.router.Generate, self._request)) as replies,
        ):
            async for reply in replies:
                match reply.WhichOneof("event"):
                    case "attempt_started":
                        self._attempt = reply.attempt_started
                    case "text" if not self._aside:
                        # Text must not overtake the event that discards the last attempt's.
                        if not self._streamed:
                            await run.log.flush()
                        run.feed.text(self._step.key, self._step.agent, reply.text, self._streamed)
                        self._streamed += len(reply.text)
                    case "attempt_failed":
                        self._failed(reply.attempt_failed, ends_call=False)
                    case "completion":
                        return self._finished(reply.completion)
        raise Outage("PEER_UNAVAILABLE", "the router's stream ended early")

    def _estimate(self) -> Usage | None:
        """What an attempt that this replica dropped has spent, from what went out and what came back."""
        if not (attempt := self._attempt):
            return None
        parts = (part for message in self._request.messages for part in message.parts)
        sent = len(self._request.instructions) + sum(
            part.ByteSize() for part in parts if not part.HasField("attachment")
        )
        usage = Usage(
            input_tokens=sent // BYTES_PER_TOKEN, output_tokens=self._streamed // BYTES_PER_TOKEN, estimated=True
        )
        usage.cost_usd = usage.input_tokens * attempt.input_token_usd + usage.output_tokens * attempt.output_token_usd
        return usage

    def _failed(self, failure: router.AttemptFailed, *, ends_call: bool) -> None:
        self._run.feed.end_text(self._step.key)
        if self._streamed:
            self._step.append(text_discarded=TextDiscarded())
        self._step.append({"ends_call": ends_call}, model_failed=failure)
        self._attempt, self._streamed = None, 0

    def _finished(self, completion: router.Completion) -> LogEntry:
        if completion.stop_reason == router.STOP_REASON_ALLOWANCE:
            cut = Error(reason="ALLOWANCE_EXCEEDED", message="the answer was cut by the run's token or cost limit")
            self._failed(router.AttemptFailed(error=cut, usage=completion.usage), ends_call=True)
            raise _AllowanceSpent
        self._run.feed.end_text(self._step.key)
        parts = completion.message.parts
        finished = ModelFinished(
            text="".join(part.text for part in parts) or completion.refusal,
            model=completion.model,
            usage=completion.usage,
            tool_calls=[part.tool_call for part in parts if part.HasField("tool_call")],
            stop_reason=completion.stop_reason,
            aside=self._aside,
        )
        return self._step.append({"messages": [completion.message], "ends_call": True}, model_finished=finished)


def _open_call(step: Step) -> list[LogEntry]:
    """The entries of the step's last Generate call, unless the log has its end."""
    call: list[LogEntry] = []
    for entry in step.log.steps.get(step.key, ()):
        call = [] if entry.ends_call else [entry] if entry.event.HasField("model_started") else [*call, entry]
    return call


def _unaccounted(step: Step) -> Usage | None:
    """What is left of the open call's allowance. A call whose end nobody saw is charged all of it."""
    started, *since = (entry.event for entry in _open_call(step))
    allowance, spent = started.model_started.allowance, [event.model_failed.usage for event in since]
    if not allowance.ListFields():
        return None
    tokens, cost = allowance.tokens - sum(map(tokens_of, spent)), allowance.cost_usd - sum(u.cost_usd for u in spent)
    return Usage(output_tokens=max(0, tokens), cost_usd=max(0, cost), estimated=True)


def close_lost_call(step: Step) -> None:
    """After a takeover, ends a call that the last owner left open."""
    if _open_call(step):
        lost = router.AttemptFailed(error=OWNER_LOST, usage=_unaccounted(step))
        step.append(text_discarded=TextDiscarded())
        step.append({"ends_call": True}, model_failed=lost)
