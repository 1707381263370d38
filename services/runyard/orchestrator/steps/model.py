"""A model call."""

from contextlib import aclosing
from itertools import count

from runyard.ext import Reply, RunFailed
from runyard.kit.errors import Outage, RunyardError
from runyard.kit.retry import pause
from runyard.orchestrator.steps.budget import in_full
from runyard.orchestrator.steps.state import LiveRun, Step
from runyard.v1 import router_pb2 as router
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import Error, Usage
from runyard.v1.run_pb2 import ModelFinished, ModelStarted, TextDiscarded


class _AllowanceSpent(Exception):
    pass


async def call_model(run: LiveRun, step: Step, request: router.GenerateRequest, aside: bool) -> Reply:
    outcomes = step.recorded("model_finished") or [entry for entry in step.recorded("model_failed") if entry.final]
    entry = outcomes[0] if outcomes else await _generate(run, step, request, aside)
    if entry.final:
        raise RunFailed(entry.event.model_failed.error.reason, entry.event.model_failed.error.message)
    finished = entry.event.model_finished
    if finished.stop_reason == router.STOP_REASON_REFUSAL:
        raise RunFailed("MODEL_REFUSED", f"{finished.model} refused to answer. {finished.text[:500]}".strip())
    if finished.stop_reason == router.STOP_REASON_LENGTH and not (finished.text or finished.tool_calls):
        raise RunFailed("OUTPUT_LIMIT", f"{finished.model} reached its output limit before it gave any answer")
    return Reply(entry.messages[0], finished.text, finished.tool_calls)


async def _generate(run: LiveRun, step: Step, request: router.GenerateRequest, aside: bool) -> LogEntry:
    need, take_all = Usage(), False
    try:
        if run.budget.limited:
            need = await run.call(run.node.peers.router.EstimateCall, request)
        for outages in count():
            async with run.budget.reserve(None if take_all else need) as (allowance, is_all):
                request.allowance.CopyFrom(allowance)
                try:
                    return await _Attempts(run, step, request, aside).stream()
                except Outage:
                    await pause(outages)
                    continue
                except _AllowanceSpent:
                    take_all = True
            if is_all:
                await run.fail(*run.budget.exhausted(need))
    except RunyardError as error:
        failure = router.AttemptFailed(error=Error(reason=error.reason, message=error.message))
    return step.append({"final": True}, model_failed=failure)


class _Attempts:
    """One Generate call, in which the router may try several models."""

    def __init__(self, run: LiveRun, step: Step, request: router.GenerateRequest, aside: bool) -> None:
        self._run, self._step, self._request, self._aside = run, step, request, aside
        self._model = ""
        self._streamed = 0

    async def stream(self) -> LogEntry:
        run, peers = self._run, self._run.node.peers
        started = ModelStarted(allowance=self._request.allowance, aside=self._aside)
        # While the router is down, one event serves for all the tries.
        entries = run.log.steps.get(self._step.key)
        if not (entries and entries[-1].event.HasField("model_started") and entries[-1].event.model_started == started):
            self._step.append(model_started=started)
        try:
            async with (
                run.reaching_out(),
                aclosing(peers.stream(run.caller, peers.router.Generate, self._request)) as replies,
            ):
                async for reply in replies:
                    match reply.WhichOneof("event"):
                        case "attempt_started":
                            self._model = reply.attempt_started.model
                        case "text" if not self._aside:
                            # Text must not overtake the event that discards the last attempt's.
                            if not self._streamed:
                                await run.log.flush()
                            run.feed.text(self._step.key, self._step.agent, reply.text, self._streamed)
                            self._streamed += len(reply.text)
                        case "attempt_failed":
                            self._failed(reply.attempt_failed)
                        case "completion":
                            return self._finished(reply.completion)
            raise Outage("PEER_UNAVAILABLE", "the router's stream ended early")
        except RunyardError as error:
            if self._model:
                lost = Error(reason=error.reason, message=error.message)
                self._failed(
                    router.AttemptFailed(model=self._model, error=lost, usage=in_full(self._request.allowance))
                )
            if error.reason == "ALLOWANCE_EXCEEDED":
                raise _AllowanceSpent from None
            raise

    def _failed(self, failure: router.AttemptFailed) -> None:
        self._run.feed.end_text(self._step.key)
        if self._streamed:
            self._step.append(text_discarded=TextDiscarded())
        self._step.append(model_failed=failure)
        self._model, self._streamed = "", 0

    def _finished(self, completion: router.Completion) -> LogEntry:
        if completion.stop_reason == router.STOP_REASON_ALLOWANCE:
            cut = Error(reason="ALLOWANCE_EXCEEDED", message="the answer was cut by the run's token or cost limit")
            self._failed(router.AttemptFailed(model=completion.model, error=cut, usage=completion.usage))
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
        return self._step.append({"messages": [completion.message]}, model_finished=finished)


def close_open_call(step: Step, error: Error, *, charge: bool) -> None:
    """Records the end of a call that its owner did not see, if the step has one."""
    last = step.log.steps[step.key][-1]
    if not (
        last.final or last.event.HasField("model_finished") or last.event.model_failed.error.reason == error.reason
    ):
        allowance = step.recorded("model_started")[-1].event.model_started.allowance
        step.append(text_discarded=TextDiscarded())
        step.append(model_failed=router.AttemptFailed(error=error, usage=in_full(allowance) if charge else None))
