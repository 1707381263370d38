"""A run's events and waits, in words for a person."""

import json
import math
import shlex
from typing import Any

from runyard.cli.output import cell
from runyard.cli.terminal import one_line
from runyard.v1 import message_pb2 as kinds
from runyard.v1 import run_pb2 as pb

MARKS = {"is_error": "error", "outcome_unknown": "outcome unknown", "diverged": "diverged", "replayed": "recorded"}


def describe(event: pb.RunEvent) -> str:
    """One line for an event that a person cares about, or nothing."""
    match getattr(event, event.WhichOneof("kind") or "run_id"):
        case pb.ToolStarted() as call:
            return f"→ {call.tool} {one_line(call.arguments_json, 200)}"
        case pb.ToolFinished() as call:
            state = "".join(f" ({word})" for field, word in MARKS.items() if getattr(call, field))
            return f"← {call.tool}{state}: {one_line(call.result, 200)}"
        case pb.ApprovalDecided(approval=approval):
            return _decided(approval, event.wait)
        case pb.WaitOpened():
            return _opened(event.wait)
        case pb.WaitClosed():
            return _closed(event.wait)
        case pb.RunSteered(input=text):
            return f"message for the agent: {one_line(text, 200)}"
        case pb.ContextAssembled(notices=notices):
            return "\n".join(notices)
        case pb.ContextCompacted(messages=count):
            return f"{count} earlier messages were summarised"
        case pb.MemberStarted():
            return f"{event.agent} starts"
        case pb.MemberFinished(error=error) if error.reason:
            return f"{event.agent} failed: {error.message}"
        case pb.Plan(steps=steps):
            return "\n".join(["plan:", *(f"  {step.id}: {one_line(step.description)}" for step in steps)])
        case pb.Progress(text=text, done=done, total=total):
            return one_line(f"{done}/{total}: {text}" if total else text)
        case pb.Artifact(name=name):
            return f"artifact: runyard runs artifact {event.run_id} {name}"
        case pb.Delay() as delay:
            return _delayed(delay, event.time.ToMilliseconds())
        case pb.RunResumed(takeover=True):
            return "the run was taken over"
    if event.HasField("request_shortened"):
        cut = event.request_shortened
        lost = f"{cut.shortened_parts} parts were shortened and {cut.dropped_messages} messages dropped"
        return f"the request did not fit the model's window: {lost}"
    if event.model_failed.model:
        return f"{event.model_failed.model} failed: {event.model_failed.error.message}"
    return ""


def _delayed(delay: pb.Delay, now_ms: int) -> str:
    """The first tries follow each other too closely for a line each."""
    age, wait = (now_ms - delay.start_time.ToMilliseconds()) / 1000, (delay.retry_time.ToMilliseconds() - now_ms) / 1000
    cause, next_try = one_line(delay.cause.message, 500), f"next try in {math.ceil(wait)} s"
    if age < 0.1:
        return f"waiting for the provider until the run's time limit, {next_try}: {cause}"
    return f"still waiting after {age:.0f} s, {next_try}: {cause}" if wait >= 3 else ""


def _subject(wait: pb.Wait) -> str:
    if wait.kind == kinds.WAIT_KIND_QUESTION:
        return f'the question "{one_line(wait.prompt)}"'
    if wait.kind == kinds.WAIT_KIND_TIMER:
        return "the sleep"
    return one_line(f"the {cell(wait, 'kind') or 'wait'} {wait.name}")


def _opened(wait: pb.Wait) -> str:
    if wait.kind == kinds.WAIT_KIND_TIMER:
        return f"sleeping until {cell(wait, 'expire_time')}"
    return f"waiting on {_subject(wait)}"


def _closed(wait: pb.Wait) -> str:
    if wait.kind == kinds.WAIT_KIND_TIMER and wait.end in (pb.WAIT_END_EXPIRED, pb.WAIT_END_ANSWERED):
        return "awake again"
    if wait.end != pb.WAIT_END_ANSWERED:
        return f"{_subject(wait)} is closed. {one_line(wait.note, 200)}".strip()
    # The answer itself is left out: it may be a token.
    verb = "came" if wait.kind == kinds.WAIT_KIND_EVENT else "was declined" if wait.is_error else "was answered"
    return f"{_subject(wait)} {verb}"


def _decided(approval: pb.Approval, wait: pb.Wait) -> str:
    subject = approval.tool or one_line(approval.reason)
    if not approval.decided_by:
        ending = "expired" if wait.end == pb.WAIT_END_EXPIRED else "withdrawn"
        return f"approval {ending}: {subject}. {one_line(approval.note, 200)}".strip()
    edit = f", edited to {one_line(approval.edited_arguments_json, 200)}" if approval.edited_arguments_json else ""
    return f"{cell(approval, 'decision')}: {subject}{edit}"


def _card(title: str, facts: dict[str, str]) -> str:
    # Flattened, so that a model's text cannot pose as a line of the card.
    return "\n".join([title, *(f"  {name}: {' '.join(text.splitlines())}" for name, text in facts.items() if text)])


def card(approval: pb.Approval) -> str:
    """Everything that a decision rests on, uncut."""
    if approval.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME:
        title = f"Nobody knows whether this call to {approval.tool} took effect."
    else:
        title = f"{approval.agent} wants to call {approval.tool}." if approval.tool else f"{approval.agent} asks:"
    facts = {"address": approval.address, "arguments": approval.arguments_json, "reason": approval.reason}
    return _card(title, facts | {"detail": approval.detail, "approval": approval.id})


def schema_of(wait: pb.Wait) -> dict[str, Any]:
    schema = json.loads(wait.schema_json or "{}")
    return schema if isinstance(schema, dict) else {}


def label(option: object) -> str:
    return option if isinstance(option, str) else json.dumps(option)


def wait_card(wait: pb.Wait, numbered: bool = False) -> str:
    """Everything that an answer rests on, uncut. Only a prompt takes an option's number."""
    schema = schema_of(wait)
    facts = {"prompt": wait.prompt}
    match wait.kind:
        case kinds.WAIT_KIND_APPROVAL:
            return card(wait.approval)
        case kinds.WAIT_KIND_QUESTION:
            title, facts = f"{wait.agent} asks:", {"question": wait.prompt}
            options = schema.get("enum", ())
            if numbered:
                facts |= {str(number): label(option) for number, option in enumerate(options, 1)}
            else:
                facts["options"] = ", ".join(json.dumps(option, ensure_ascii=False) for option in options)
        case kinds.WAIT_KIND_CALLER_TOOL:
            title, facts = (
                f"{wait.agent} calls {wait.name}, which its caller answers.",
                {"arguments": wait.arguments_json},
            )
        case kinds.WAIT_KIND_TIMER:
            title = f"{wait.agent} sleeps."
        case kinds.WAIT_KIND_SIGN_IN:
            title = f"{wait.agent} needs you to sign in to {wait.name}."
            facts["open"] = wait.url
        case _:
            title = f"{wait.agent} waits for {_subject(wait)}."
    if schema.get("type") != "string":
        facts["schema"] = wait.schema_json
    return _card(title, facts | {"until": cell(wait, "expire_time"), "wait": wait.id})


def remedy(wait: pb.Wait) -> str:
    """The command that answers it."""
    if wait.kind == kinds.WAIT_KIND_APPROVAL:
        return f"runyard approvals approve {wait.id}"
    if wait.kind == kinds.WAIT_KIND_EVENT:
        return f"runyard runs send {wait.run_id} {shlex.quote(wait.name)} --data JSON"
    if wait.kind == kinds.WAIT_KIND_SIGN_IN:
        return f"open {wait.url}" if wait.url else f"runyard runs answer {wait.id} - < TOKEN_FILE"
    return f"runyard runs answer {wait.id} {'TEXT' if schema_of(wait).get('type') == 'string' else '--data JSON'}"
