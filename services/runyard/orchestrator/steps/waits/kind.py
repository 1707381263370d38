"""What a kind of wait may say about itself, and what holds where it does not."""

import time
from typing import Any

from runyard.ext.schemas import describe, fitted, schema_problems
from runyard.ext.text import dump_json, parse_json
from runyard.kit.errors import InvalidArgument
from runyard.kit.identity import Caller
from runyard.kit.messages import timestamp
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings.core import Limits
from runyard.kit.sql import Record
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import APPROVER_NONE, EFFECT_READ, ToolDefinition, WaitKind
from runyard.v1.orchestrator_pb2 import AnswerWaitRequest
from runyard.v1.tool_pb2 import PrepareCallResponse


def waiting_tool(
    kind: WaitKind.ValueType, name: str, description: str, /, *required: str, **fields: Any
) -> ToolDefinition:
    schema = dump_json({"type": "object", "properties": fields, "required": required, "additionalProperties": False})
    return ToolDefinition(
        name=name,
        description=description,
        input_schema_json=schema,
        effect=EFFECT_READ,
        approval=APPROVER_NONE,
        waits=kind,
    )


def parsed(field: str, text: str, limits: Limits) -> Any:
    """JSON that a caller sends to a run."""
    try:
        if len(text.encode()) > limits.input_bytes:
            raise ValueError(f"it is over {limits.input_bytes} bytes (limits.input_bytes)")
        return parse_json(text, limits.json_depth)
    except ValueError as error:
        raise InvalidArgument(
            "BAD_ANSWER", f"{field} is not usable JSON: {error}", fields={field: str(error)}
        ) from None


class Kind:
    kind: WaitKind.ValueType
    # The tool by which a model opens such a wait.
    tool: ToolDefinition | None = None
    # It is announced by the webhook, and ends `WaitRun`.
    needs_somebody = True
    takes_early_answers = False

    def event(self, wait: pb.Wait) -> pb.RunEvent:
        return pb.RunEvent(wait_closed=pb.WaitClosed()) if wait.end else pb.RunEvent(wait_opened=pb.WaitOpened())

    def gives_way(self, wait: pb.Wait) -> bool:
        return True

    def ending(self, wait: pb.Wait) -> pb.RunEnding | None:
        return None

    def prepare(self, tool: ToolDefinition, arguments_json: str, limits: Limits) -> PrepareCallResponse:
        """Checks a call to a tool of this kind, as the tool service checks its own."""
        try:
            arguments = fitted(tool.input_schema_json, parse_json(arguments_json or "{}", limits.json_depth))
            if problems := schema_problems(tool.input_schema_json, arguments):
                raise ValueError(describe(problems))
        except ValueError as error:
            return PrepareCallResponse(error=f"Bad arguments for {tool.name}: {error}")
        return PrepareCallResponse(arguments_json=dump_json(arguments))

    def wait_for_call(self, tool: ToolDefinition, arguments_json: str, limits: Limits) -> pb.Wait:
        """Raises ValueError with what the model must put right."""
        wait = pb.Wait(kind=self.kind, name=tool.name, arguments_json=arguments_json)
        self.fill(wait, parse_json(arguments_json, limits.json_depth), limits)
        return self.with_deadline(wait, limits)

    def fill(self, wait: pb.Wait, arguments: Any, limits: Limits) -> None:
        """Adds what a call's arguments say."""

    def with_deadline(self, wait: pb.Wait, limits: Limits, seconds: float | None = None) -> pb.Wait:
        if seconds is not None and seconds > limits.wait_seconds:
            raise ValueError(f"a wait may last at most {limits.wait_seconds:.0f} seconds (limits.wait_seconds)")
        if not wait.HasField("expire_time"):
            seconds = limits.approval_seconds if seconds is None else max(0, seconds)
            wait.MergeFrom(pb.Wait(expire_time=timestamp(time.time() + seconds)))
        return wait

    def may_answer(self, row: Record, caller: Caller) -> bool:
        return caller.user == row.user_id or caller.is_admin

    def tokens_in(self, wait: pb.Wait, request: AnswerWaitRequest, limits: Limits) -> dict[str, str]:
        """What an answer gives the run for its tools, by credential. It is sealed, and kept apart from the wait."""
        return {}

    async def accept(
        self, wait: pb.Wait, request: AnswerWaitRequest, caller: Caller, limits: Limits, peers: Peers
    ) -> pb.Wait:
        """The fields that an answer adds to the wait. A refusal leaves it open."""
        answer = parsed("answer_json", request.answer_json or ("null" if request.is_error else ""), limits)
        if wait.schema_json and not request.is_error and (problems := schema_problems(wait.schema_json, answer)):
            fields = {f"answer_json{path[1:]}": problem for path, problem in problems.items()}
            raise InvalidArgument("BAD_ANSWER", f"the answer fails its schema: {describe(problems)}", fields=fields)
        return pb.Wait(answer_json=dump_json(answer), is_error=request.is_error)

    def outcome(self, wait: pb.Wait) -> pb.ToolFinished:
        """What the model hears once the wait has closed."""
        if wait.end != pb.WAIT_END_ANSWERED:
            return pb.ToolFinished(result=f"There is no answer. {wait.note}", is_error=True)
        answer = parse_json(wait.answer_json, wait.answer_json.count("[") + wait.answer_json.count("{"))
        return pb.ToolFinished(result=answer if isinstance(answer, str) else wait.answer_json, is_error=wait.is_error)

    def unattended(self, wait: pb.Wait) -> pb.Wait:
        """How it closes in a replay or a test that has no recorded answer."""
        wait.end, wait.note = pb.WAIT_END_EXPIRED, "Nobody answers in a replay or a test."
        return wait
