"""Puts a run's waits to the person behind an MCP client, and brings their answers back."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from mcp_types import ElicitResult

from runyard.ext.schemas import describe, schema_problems
from runyard.ext.text import dump_json, parse_json
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import inputs, notices
from runyard.kit.errors import FailedPrecondition
from runyard.v1 import message_pb2 as kinds
from runyard.v1.orchestrator_pb2 import AnswerWaitRequest, DecideApprovalRequest
from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME, Decision, Wait

_NOTE = {"type": "string", "title": "Note", "description": "The agent reads this."}


def modes_of(capabilities: dict[str, Any]) -> set[str]:
    """A client that names no mode shows forms."""
    declared = capabilities.get("elicitation")
    return ({"form", "url"} & declared.keys() or {"form"}) if isinstance(declared, dict) else set()


def requests_for(waits: Iterable[Wait], modes: Collection[str]) -> dict[str, Any]:
    """By wait id, for the waits that this client's user can answer."""
    asked = {wait.id: params for wait in waits if (params := _params(wait)) and params["mode"] in modes}
    return {key: {"method": "elicitation/create", "params": params} for key, params in asked.items()}


def _params(wait: Wait) -> dict[str, Any] | None:
    match wait.kind:
        case kinds.WAIT_KIND_QUESTION:
            return {"mode": "form", "message": wait.prompt, "requestedSchema": _own_form(wait) or _answer_form(wait)}
        case kinds.WAIT_KIND_APPROVAL if wait.approval.approver != kinds.APPROVER_REVIEWER:
            return {"mode": "form", "message": _card(wait), "requestedSchema": _decision_form(wait)}
        case kinds.WAIT_KIND_SIGN_IN if wait.url:
            return {"mode": "url", "message": f"Sign in to {wait.name}.", "url": wait.url}
    return None


def _schema(wait: Wait) -> Any:
    return parse_json(wait.schema_json or '{"type": "string"}')


def _is_field(schema: Any) -> bool:
    """A form is flat: it holds plain values, and lists of choices."""
    if not isinstance(schema, dict):
        return False
    items = schema.get("items")
    choices = schema.get("type") == "array" and isinstance(items, dict) and bool({"enum", "anyOf"} & items.keys())
    return choices or schema.get("type") in ("string", "number", "integer", "boolean")


def _own_form(wait: Wait) -> dict[str, Any] | None:
    schema = _schema(wait)
    if schema.get("type") != "object" or "properties" not in schema:
        return None
    form = {key: schema[key] for key in ("type", "properties", "required") if key in schema}
    return form if all(map(_is_field, schema["properties"].values())) else None


def _answer_form(wait: Wait) -> dict[str, Any]:
    schema = _schema(wait)
    field = schema if _is_field(schema) else {"type": "string", "description": f"JSON that fits {wait.schema_json}"}
    return {"type": "object", "properties": {"answer": field}, "required": ["answer"]}


def _decision_form(wait: Wait) -> dict[str, Any]:
    """Accepting the form approves a call. Only a choice that is made repeats one."""
    unknown = wait.approval.kind == APPROVAL_KIND_UNKNOWN_OUTCOME
    choices = ["skip", "already_done", "approve", "reject"] if unknown else ["approve", "skip", "reject"]
    meaning = f"approve makes the call{' again' * unknown}, skip goes on without it, and reject ends the run."
    decision = {"type": "string", "title": "Decision", "description": meaning, "enum": choices}
    return {
        "type": "object",
        "properties": {"decision": decision if unknown else decision | {"default": "approve"}, "note": _NOTE},
        "required": ["decision"] if unknown else [],
    }


def _card(wait: Wait) -> str:
    """Each value keeps to its line and shows what is invisible, so that a model's text cannot pass for Runyard's."""
    card = wait.approval
    lines = {"Agent": card.agent, "Address": card.address, "Arguments": card.arguments_json if card.tool else ""}
    lines |= {"What happened": card.detail, "The agent says": card.reason}
    shown = [f"{label}: {''.join(map(_visible, value))}" for label, value in lines.items() if value]
    return "\n".join([notices.describe(wait), *shown])


def _visible(character: str) -> str:
    return character if character.isprintable() else json.dumps(character)[1:-1]


async def answer(link: HttpLink, wait: Wait, result: ElicitResult) -> None:
    """Anything but `accept` declines. A wait that has closed meanwhile keeps the answer that came first."""
    accepted, content = result.action == "accept", result.content or {}
    with suppress(FailedPrecondition):
        if wait.kind == kinds.WAIT_KIND_APPROVAL:
            await link.call("DecideApproval", _decision(wait, content if accepted else {"decision": "skip"}))
        elif not accepted:
            await link.call("AnswerWait", AnswerWaitRequest(id=wait.id, is_error=True))
        elif wait.kind == kinds.WAIT_KIND_QUESTION:
            await link.call("AnswerWait", AnswerWaitRequest(id=wait.id, answer_json=_answer_json(wait, content)))


def _check(form: dict[str, Any], content: dict[str, Any]) -> None:
    if problems := schema_problems(dump_json(form | {"additionalProperties": False}), content):
        raise inputs.invalid("content", f"this does not fit the form: {describe(problems)}")


def _decision(wait: Wait, content: dict[str, Any]) -> DecideApprovalRequest:
    _check(_decision_form(wait), content)
    decision = Decision.Value(f"DECISION_{content.get('decision', 'approve').upper()}")
    return DecideApprovalRequest(id=wait.id, decision=decision, note=content.get("note", ""))


def _answer_json(wait: Wait, content: dict[str, Any]) -> str:
    if _own_form(wait):
        return dump_json(content)
    _check(_answer_form(wait), content)
    return dump_json(content["answer"]) if _is_field(_schema(wait)) else str(content["answer"])
