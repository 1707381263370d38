"""Answers from an earlier run's recording, and writes that a replay or a test holds back."""

from collections.abc import Iterable

from runyard.ext.writes import canonical
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.cuts import SUMMARY
from runyard.orchestrator.steps.history import History
from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.message_pb2 import EFFECT_READ, WAIT_KIND_APPROVAL, ToolCall, WaitKind
from runyard.v1.run_pb2 import (
    APPROVAL_KIND_UNKNOWN_OUTCOME,
    DECISION_ALREADY_DONE,
    WAIT_END_ANSWERED,
    Approval,
    DoneBefore,
    ToolFinished,
    Wait,
)

CONTEXT_KEY = "@context"
MAX_WRITES_ON_A_CARD, MAX_TEXT_ON_A_CARD = 20, 500


def recording_of(first: RunSpec, entries: Iterable[LogEntry], with_tools: bool) -> list[LogEntry]:
    """What a replay keeps of a run."""
    said = ["run_steered", "steering_heard", *["approval_decided", "wait_closed"] * with_tools]
    # A run that was itself a replay took the user's messages and answers from its recording, and logged none.
    inherited = [entry for entry in first.recording if entry.event.WhichOneof("kind") in said]
    kinds = [*said, *["tool_finished"] * with_tools]
    own = [entry for entry in entries if entry.event.step == CONTEXT_KEY or entry.event.WhichOneof("kind") in kinds]
    return inherited + own


def writes_of(entries: Iterable[LogEntry]) -> list[DoneBefore]:
    """The calls of a run that took effect or may have, those still in flight included."""
    writes: dict[str, DoneBefore] = {}
    for event in (entry.event for entry in entries):
        started, card = event.tool_started, event.approval_decided.approval
        if started.tool and started.effect != EFFECT_READ:
            writes[event.step] = DoneBefore(tool=started.tool, arguments_json=started.arguments_json)
        elif card.tool and (card.decision == DECISION_ALREADY_DONE or card.kind == APPROVAL_KIND_UNKNOWN_OUTCOME):
            writes[event.step] = DoneBefore(tool=card.tool, arguments_json=card.arguments_json)
        elif not (event.HasField("tool_finished") and event.step in writes):
            continue
        write, finished = writes[event.step], event.tool_finished
        write.arguments_json = write.arguments_json[:MAX_TEXT_ON_A_CARD]
        write.result = finished.result[:MAX_TEXT_ON_A_CARD]
        write.outcome_unknown = finished.outcome_unknown or not event.HasField("tool_finished")
        if finished.is_error:
            del writes[event.step]
    return list(writes.values())


def tell_of_first_run(means: Means, card: Approval) -> None:
    """Whoever approves a replay's write must know that it may have been made already."""
    apart = means.spec.apart
    if not apart.run_id:
        return
    card.replay_of = apart.run_id
    card.done_before.extend(sorted(apart.writes, key=lambda write: write.tool == card.tool)[-MAX_WRITES_ON_A_CARD:])
    lines = [
        f"- {write.tool} {write.arguments_json}: {'outcome unknown' if write.outcome_unknown else write.result}"
        for write in card.done_before
    ]
    if left_out := len(apart.writes) - len(lines):
        lines.append(f"- and {left_out} more")
    done = "had already made these writes:" if lines else "had made no write."
    opening = f"This is a replay of {apart.run_id}, and this call would go out for real. That run {done}"
    card.detail = "\n".join([card.detail, opening, *lines]).strip()


def recorded_history(means: Means) -> History:
    for entry in means.spec.recording:
        if entry.event.step == CONTEXT_KEY:
            references = (part.reference for part in entry.messages[-1].parts)
            summary = next((each.text for each in references if each.label == SUMMARY), "")
            return History(entry.messages[: entry.event.context_assembled.history_messages], summary, entry.writes)
    return History()


def function_of(tool: str, agent: str) -> str:
    """A bundle's tools are `AGENT.FUNCTION`. By the function alone, one case or recording serves two such agents."""
    return tool.removeprefix(f"{agent}.")


def _results_of(call: ToolCall, agent: str, entries: Iterable[LogEntry]) -> list[ToolFinished]:
    arguments, function = canonical(call.arguments_json), function_of(call.tool, agent)
    return [
        entry.event.tool_finished
        for entry in entries
        if (tool := entry.event.tool_finished.tool)
        and (tool == call.tool or function_of(tool, entry.event.agent) == function)
        and canonical(entry.call.arguments_json) == arguments
    ]


def recorded_result(means: Means, call: ToolCall) -> ToolFinished | None:
    """The recorded answer to the same call. Repeats of a call get its recorded answers in order."""
    if not means.spec.recording:
        return None
    agent = means.run.row.agent
    recorded = [result for result in _results_of(call, agent, means.spec.recording) if not result.diverged]
    used = sum(result.replayed for result in _results_of(call, agent, means.run.log.entries)) if recorded else 0
    if used >= len(recorded):
        return None
    answer = recorded[used]
    return ToolFinished(result=answer.result, is_error=answer.is_error, sources=answer.sources, replayed=True)


def held_back(call: ToolCall) -> ToolFinished:
    result = f"{call.tool} was not called: this run is a replay or a test, and it has no recorded answer to this call."
    return ToolFinished(result=result, diverged=True)


def unanswered(means: Means, call: ToolCall) -> ToolFinished:
    """For a question or a wait with no recorded answer. A model seldom words a question the same way twice."""
    outcome = held_back(call)
    answered = [
        f"- {entry.call.arguments_json}: {done.result}"
        for entry in means.spec.recording
        if (done := entry.event.tool_finished).tool == call.tool and not (done.diverged or done.is_error)
    ]
    if answered:
        outcome.result = "\n".join([f"{outcome.result} Go on from these answers, if one fits:", *answered])
    return outcome


def recorded_messages(means: Means, step_key: str) -> list[str]:
    """What the user had sent to the recorded run, and the same step took up."""
    events = [entry.event for entry in means.spec.recording]
    heard = {each for event in events if event.step == step_key for each in event.steering_heard.ids}
    return [event.run_steered.input for event in events if event.run_steered.id in heard]


def recorded_closing(means: Means, step_key: str, kind: WaitKind.ValueType) -> Wait | None:
    """How the same step's wait closed in the recorded run. Another agent may wait for something else under that key."""
    for event in (entry.event for entry in means.spec.recording if entry.event.step == step_key):
        if event.HasField("approval_decided") and kind == WAIT_KIND_APPROVAL:
            return Wait(kind=WAIT_KIND_APPROVAL, end=WAIT_END_ANSWERED, approval=event.approval_decided.approval)
        if event.HasField("wait_closed") and event.wait.kind == kind:
            return event.wait
    return None
