"""Answers from an earlier run's recording, and writes that a replay or a test holds back."""

from collections.abc import Iterable

from runyard.ext.text import dump_json, parse_json
from runyard.orchestrator.steps.state import LiveRun
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import Message, ToolCall
from runyard.v1.run_pb2 import DECISION_APPROVE, Approval, ToolFinished

CONTEXT_KEY = "@context"


def recording_of(entries: Iterable[LogEntry], with_tools: bool) -> list[LogEntry]:
    """What a replay keeps of a run."""
    kinds = ("tool_finished", "approval_decided") if with_tools else ()
    return [entry for entry in entries if entry.event.step == CONTEXT_KEY or entry.event.WhichOneof("kind") in kinds]


def recorded_history(run: LiveRun) -> tuple[list[Message], str]:
    """The earlier turns, and the summary of those before them."""
    messages = [
        message for entry in run.spec.recording if entry.event.step == CONTEXT_KEY for message in entry.messages
    ]
    references = (part.reference for retrieved in messages[-1:] for part in retrieved.parts)
    return messages[:-1], next((each.text for each in references if each.label == "summary"), "")


def _canonical(arguments_json: str) -> str:
    try:
        return dump_json(parse_json(arguments_json or "{}"), sort_keys=True)
    except ValueError:
        return arguments_json


def _results_of(call: ToolCall, entries: Iterable[LogEntry]) -> list[ToolFinished]:
    arguments = _canonical(call.arguments_json)
    return [
        entry.event.tool_finished
        for entry in entries
        if entry.event.tool_finished.tool == call.tool and _canonical(entry.call.arguments_json) == arguments
    ]


def recorded_result(run: LiveRun, call: ToolCall) -> ToolFinished | None:
    """The recorded answer to the same call. Repeats of a call get its recorded answers in order."""
    recorded = [result for result in _results_of(call, run.spec.recording) if not result.diverged]
    used = sum(result.replayed for result in _results_of(call, run.log.entries)) if recorded else 0
    if used >= len(recorded):
        return None
    answer = recorded[used]
    return ToolFinished(result=answer.result, is_error=answer.is_error, sources=answer.sources, replayed=True)


def held_back(call: ToolCall) -> ToolFinished:
    result = f"{call.tool} was not called: this run is a replay or a test, and it has no recorded answer to this call."
    return ToolFinished(result=result, diverged=True)


def recorded_answer(run: LiveRun, step_key: str) -> Approval:
    """What a person answered to the same question, or else yes."""
    for entry in run.spec.recording:
        if entry.event.step == step_key and entry.event.HasField("approval_decided"):
            return entry.event.approval_decided.approval
    return Approval(decision=DECISION_APPROVE)
