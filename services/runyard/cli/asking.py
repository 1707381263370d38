"""Asks the person at a terminal for the answer to one wait."""

import json
from contextlib import suppress
from typing import Any

import grpc

from runyard.cli import keyboard
from runyard.cli.command import Mistake, json_argument
from runyard.cli.narration import label, schema_of
from runyard.cli.terminal import complain, inert_json, note, one_line
from runyard.client import Client, RunyardError
from runyard.client.calls import DecisionName
from runyard.v1 import message_pb2 as kinds
from runyard.v1.orchestrator_pb2 import DecideApprovalRequest
from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME, DECISION_APPROVE, Wait

DECISIONS: dict[str, DecisionName] = {
    **dict.fromkeys(("a", "approve", "y", "yes"), "approve"),
    **dict.fromkeys(("s", "skip", "n", "no"), "skip"),
    **dict.fromkeys(("r", "reject"), "reject"),
    **dict.fromkeys(("d", "done"), "already_done"),
}
BOOLEANS = {**dict.fromkeys(("y", "yes", "true"), True), **dict.fromkeys(("n", "no", "false"), False)}
COMMANDS = "/say TEXT gives the agent a message instead, /skip declines, and /later leaves the run waiting."


class Asking:
    def __init__(self, client: Client, wait: Wait) -> None:
        self._client, self._wait = client, wait
        # A message to the agent closes the run's other waits too.
        self.steered = False

    def stands(self) -> bool:
        try:
            return any(wait.id == self._wait.id for wait in self._client.get(self._wait.run_id).waits)
        except RunyardError as error:
            if error.is_outage:
                return True
            raise

    def settle(self) -> bool:
        """True if the run has something to go on with. An answer that is refused is asked for again."""
        if self._wait.kind != kinds.WAIT_KIND_APPROVAL:
            note(COMMANDS)
        while True:
            try:
                self._ask()
                return True
            except keyboard.Overtaken:
                return True
            except EOFError:
                return False
            except Mistake as mistake:
                complain(str(mistake))
            except RunyardError as error:
                complain(error.message)
                for path, fault in error.fields.items():
                    if fault not in error.message:
                        complain(f"{path}: {fault}")
                if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                    return not self.stands()

    def _line(self, question: str) -> str:
        return self._obeyed(keyboard.ask_while(self.stands, question))

    def _obeyed(self, line: str) -> str:
        """The line, unless it is one of the commands."""
        match line.split(maxsplit=1):
            case ["/later" | "/exit" | "/quit"]:
                raise EOFError
            case ["/say"]:
                raise Mistake("/say needs the message after it")
            case ["/say", text]:
                self._client.steer(self._wait.run_id, text)
                self.steered = True
            case ["/skip"] if self._wait.kind == kinds.WAIT_KIND_APPROVAL:
                self._client.decide(self._wait.id, "skip")
            case ["/skip"]:
                self._client.answer(self._wait.id, is_error=True)
            case _:
                return line
        raise keyboard.Overtaken

    def _ask(self) -> None:
        wait = self._wait
        match wait.kind:
            case kinds.WAIT_KIND_APPROVAL:
                self._decide()
            case kinds.WAIT_KIND_SIGN_IN if wait.url:
                while True:
                    self._line("Waiting for you to sign in.")
            case kinds.WAIT_KIND_SIGN_IN:
                self._client.answer(wait.id, self._obeyed(keyboard.ask_secret("Token (not shown):") or "/later"))
            case kinds.WAIT_KIND_EVENT:
                data = self._value("Wait for it, or type its data as JSON:", {})
                self._client.answer(wait.id, data)
            case _:
                self._client.answer(wait.id, self._form(schema_of(wait)))

    def _decide(self) -> None:
        approval = self._wait.approval
        unknown = approval.kind == APPROVAL_KIND_UNKNOWN_OUTCOME
        editable = bool(approval.tool) and not unknown
        choices = "[a]pprove running it again, it was [d]one" if unknown else "[a]pprove" + ", [e]dit" * editable
        while True:
            answer = self._line(f"{choices}, [s]kip, [r]eject the run, /say TEXT, or decide [l]ater?").lower()
            if answer in ("l", "later"):
                raise EOFError
            if decision := DECISIONS.get(answer):
                remark = self._line("Note for the model (optional):") if decision in ("skip", "already_done") else ""
                self._client.decide(approval.id, decision, note=remark)
                return
            if editable and answer in ("e", "edit"):
                question = "Edit the arguments. Enter approves them, and an empty line goes back:"
                if edited := keyboard.edit(question, inert_json(approval.arguments_json)):
                    json_argument("the arguments", edited)
                    request = DecideApprovalRequest(id=approval.id, decision=DECISION_APPROVE, arguments_json=edited)
                    self._client.call(self._client.orchestrator.DecideApproval, request)
                    return

    def _form(self, schema: dict[str, Any]) -> Any:
        """An object is asked for field by field."""
        if "properties" not in schema:
            return self._value("Answer:" if schema.get("type") == "string" else "Answer, as JSON:", schema)
        if not schema["properties"]:
            while not BOOLEANS.get(self._line("[y]es, or /skip?").lower()):
                pass
        answer = {}
        for name, field in schema["properties"].items():
            field = field if isinstance(field, dict) else {}
            optional = name not in schema.get("required", ())
            kind = " / ".join(map(label, field.get("enum", ()))) or label(field.get("type", "JSON"))
            hints = ", ".join(filter(None, [field.get("description"), kind, "optional" * optional]))
            if (value := self._value(f"{one_line(f'{name} ({hints})', 500)}:", field, optional)) is not ...:
                answer[name] = value
        return answer

    def _value(self, question: str, schema: dict[str, Any], optional: bool = False) -> Any:
        """`...` if it is left out."""
        while True:
            if line := self._line(question):
                try:
                    return _understood(line, schema)
                except Mistake as mistake:
                    complain(str(mistake))
            elif optional:
                return ...


def _understood(line: str, schema: dict[str, Any]) -> Any:
    if options := schema.get("enum"):
        # An option's own text wins over another's number.
        spellings = {str(number): option for number, option in enumerate(options, 1)}
        spellings |= {label(option).casefold(): option for option in options}
        spellings |= {label(option): option for option in options}
        for spelling in (line, line.casefold()):
            with suppress(KeyError):
                return spellings[spelling]
        raise Mistake(f"type one of {json.dumps(options, ensure_ascii=False)}, or its number")
    if schema.get("type") == "boolean" and line.lower() in BOOLEANS:
        return BOOLEANS[line.lower()]
    return line if schema.get("type") == "string" else json_argument("the answer", line)
