"""Between a case as people write it, and the recording that a run starts from."""

from collections.abc import Iterable, Iterator

from runyard.ext.turns import assistant_says, references_only, tools_say, user_says
from runyard.orchestrator.steps.cuts import SUMMARY
from runyard.orchestrator.steps.replay import CONTEXT_KEY
from runyard.v1.agent_pb2 import ContextOptions, Example, Limits, PastCall, PastTurn
from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Message, Part, Reference, ToolCall, ToolResult
from runyard.v1.run_pb2 import RUN_PURPOSE_TEST, CreateRunRequest, RunOptions, ToolFinished
from runyard.v1.stored_cases_pb2 import StoredCase


def checks_in(example: Example) -> Example:
    checks = Example()
    checks.CopyFrom(example)
    for field in ("input", "history", "tool_results", "vars", "redact_pii"):
        checks.ClearField(field)
    return checks


def from_example(example: Example) -> StoredCase:
    options = RunOptions(redact_pii=example.redact_pii)
    source = RunSpec(request=CreateRunRequest(input=example.input, vars=example.vars, options=options))
    source.apart.purpose = RUN_PURPOSE_TEST
    if example.history:
        messages = [message for number, turn in enumerate(example.history) for message in _messages(turn, number)]
        summary = "\n\n".join(turn.summary for turn in example.history if turn.summary)
        notes = references_only([Reference(label=SUMMARY, text=summary)] if summary else [])
        context = source.recording.add(messages=[*messages, notes])
        context.event.step, context.event.context_assembled.history_messages = CONTEXT_KEY, len(messages)
    for past in example.tool_results:
        entry = source.recording.add(call=_call(past, ""))
        entry.event.tool_finished.CopyFrom(ToolFinished(tool=past.tool, result=past.result, is_error=past.is_error))
    return StoredCase(example=checks_in(example), source=source)


def _call(past: PastCall, id: str) -> ToolCall:
    return ToolCall(id=id, tool=past.tool, arguments_json=past.arguments_json or "{}")


def _messages(turn: PastTurn, number: int) -> Iterator[Message]:
    match turn.WhichOneof("kind"):
        case "user":
            yield user_says(turn.user)
        case "assistant":
            yield assistant_says(turn.assistant)
        case "call":
            past, id = turn.call, f"past_{number}"
            yield Message(speaker=SPEAKER_ASSISTANT, parts=[Part(tool_call=_call(past, id))])
            yield tools_say([ToolResult(call_id=id, tool=past.tool, result=past.result, is_error=past.is_error)])


def to_example(case: StoredCase) -> Example:
    request = case.source.request
    example = Example(input=request.input, vars=request.vars, redact_pii=request.options.redact_pii)
    example.MergeFrom(case.example)
    for entry in case.source.recording:
        if entry.event.step == CONTEXT_KEY:
            notes = (part.reference for part in entry.messages[-1].parts)
            example.history.extend(PastTurn(summary=note.text) for note in notes if note.label == SUMMARY)
            example.history.extend(_turns(_history_in(entry)))
        elif entry.event.HasField("tool_finished") and not (done := entry.event.tool_finished).diverged:
            arguments = entry.call.arguments_json
            example.tool_results.add(
                tool=done.tool, arguments_json=arguments, result=done.result, is_error=done.is_error
            )
    return example


def _history_in(context: LogEntry) -> list[Message]:
    return context.messages[: context.event.context_assembled.history_messages]


def _turns(messages: Iterable[Message]) -> Iterator[PastTurn]:
    arguments: dict[str, str] = {}
    for message in messages:
        if text := "\n".join(part.text for part in message.parts if part.text):
            yield PastTurn(user=text) if message.speaker == SPEAKER_USER else PastTurn(assistant=text)
        for part in message.parts:
            if part.HasField("tool_call"):
                arguments[part.tool_call.id] = part.tool_call.arguments_json
            elif part.HasField("tool_result"):
                done = part.tool_result
                past = PastCall(tool=done.tool, result=done.result, is_error=done.is_error)
                past.arguments_json = arguments.get(done.call_id, "")
                yield PastTurn(call=past)


def left_out(source: RunSpec) -> list[str]:
    """What the kept case has, and its Example cannot hold."""
    request = source.request
    earlier = (part for entry in source.recording for message in entry.messages for part in message.parts)
    # Callers send `limits` and `context` even when nothing in them is set.
    options = (field.name for field, value in request.options.ListFields() if value not in (Limits(), ContextOptions()))
    has = {
        "attachments": request.attachments or any(part.HasField("attachment") for part in earlier),
        "caller_tools": request.caller_tools,
        "instructions": request.instructions,
        "options": set(options) - {"hold_writes", "redact_pii"},
    }
    return [name for name, value in has.items() if value]
