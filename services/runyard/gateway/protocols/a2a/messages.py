"""What a client's message does: it starts a run, answers a wait, or steers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import ContentTypeNotSupportedError, UnsupportedOperationError
from pydantic import BaseModel, Field

from runyard.client.view import ENDED
from runyard.ext.text import dump_json, parse_json
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import inputs
from runyard.kit.errors import FailedPrecondition, InvalidArgument
from runyard.kit.ids import derived_id
from runyard.v1 import message_pb2 as kinds
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb


class _Reply(BaseModel, extra="forbid"):
    """A data part that answers the wait which it names."""

    wait_id: str = Field(alias="waitId")
    answer: Any = None
    is_error: bool = Field(default=False, alias="isError")
    decision: Literal["approve", "reject", "skip", "already_done"] | None = None
    note: str = ""
    arguments: dict[str, Any] | None = None


class Incoming:
    def __init__(self, agent: str, message: a2a.Message, as_json: dict[str, Any]) -> None:
        """Data parts are read from `as_json`, since protobuf would round their large integers."""
        if message.role != a2a.ROLE_USER:
            raise inputs.invalid("message.role", "this must be ROLE_USER")
        self._agent, self._context_id = agent, message.context_id
        self._request_id = derived_id("a2a", agent, message.message_id)
        self._replies: list[_Reply] = []
        parts: list[kinds.Part] = []
        for index, (part, values) in enumerate(zip(message.parts, as_json["parts"], strict=True)):
            field, data = f"message.parts[{index}]", values["data"] if part.HasField("data") else None
            match part.WhichOneof("content"):
                case "text":
                    parts.append(kinds.Part(text=part.text))
                case "data" if isinstance(data, dict) and "waitId" in data:
                    # As a new task's input, a token or a decision would go to the model.
                    if not message.task_id:
                        raise inputs.invalid("message.taskId", "a part with a waitId needs the taskId of that wait")
                    self._replies.append(inputs.validated(_Reply, data))
                case "data":
                    parts.append(kinds.Part(text=dump_json(data)))
                case None:
                    raise inputs.invalid(field, "a part needs text, raw, url or data")
                case _:
                    parts.append(_file(field, part))
        self._text = "\n\n".join(part.text for part in parts if part.text)
        self._attachments = [part.attachment for part in parts if part.HasField("attachment")]

    async def start(self, link: HttpLink) -> pb.Run:
        request = pb.CreateRunRequest(agent=self._agent, input=self._text, attachments=self._attachments)
        request.conversation_id, request.request_id = self._context_id, self._request_id
        return await link.create(request)

    async def deliver(self, link: HttpLink, run: pb.Run, events: Sequence[pb.RunEvent]) -> None:
        """To the run whose turn it is, with its log so far."""
        if self._attachments:
            raise ContentTypeNotSupportedError("a task that has begun takes no files; send them in a new task")
        known = {event.wait.id: event.wait for event in events if event.HasField("wait")}
        known |= {wait.id: wait for wait in run.waits}
        for reply in self._replies:
            if reply.wait_id not in known:
                raise inputs.invalid("waitId", f"this task has no wait {reply.wait_id!r}")
            await self._reply(link, known[reply.wait_id], reply)
        if self._replies or await self._was_heard(link, run, list(known.values()), events):
            return
        if run.state in ENDED:
            raise UnsupportedOperationError("this task has ended; send the message with its contextId and no taskId")
        first_of = {wait.kind: wait for wait in reversed(run.waits)}
        if kinds.WAIT_KIND_SIGN_IN in first_of:
            return  # The text may be a token, which no model may see.
        if kinds.WAIT_KIND_QUESTION in first_of:
            await self._answer(link, first_of[kinds.WAIT_KIND_QUESTION])
        # Text neither decides an approval nor closes it.
        elif kinds.WAIT_KIND_APPROVAL not in first_of:
            await self._steer(link, run)

    async def _was_heard(
        self, link: HttpLink, run: pb.Run, waits: list[pb.Wait], events: Sequence[pb.RunEvent]
    ) -> bool:
        """A retry must not answer the next question. Only the request that closed a wait can answer it again."""
        still_open = {wait.id for wait in run.waits}
        for wait in waits:
            if wait.kind == kinds.WAIT_KIND_QUESTION and wait.id not in still_open:
                with suppress(FailedPrecondition, InvalidArgument):
                    await self._answer(link, wait)
                    return True
        if any(event.HasField("run_steered") and event.run_steered.input == self._text for event in events):
            with suppress(FailedPrecondition):
                await self._steer(link, run)
                return True
        return False

    async def _answer(self, link: HttpLink, wait: pb.Wait) -> None:
        wants_text = parse_json(wait.schema_json or "{}").get("type", "string") == "string"
        answer = dump_json(self._text.strip()) if wants_text else self._text
        await link.call(
            "AnswerWait", api.AnswerWaitRequest(id=wait.id, answer_json=answer, request_id=self._request_id)
        )

    async def _steer(self, link: HttpLink, run: pb.Run) -> None:
        await link.call("SteerRun", api.SteerRunRequest(id=run.id, input=self._text, request_id=self._request_id))

    async def _reply(self, link: HttpLink, wait: pb.Wait, reply: _Reply) -> None:
        if wait.kind != kinds.WAIT_KIND_APPROVAL:
            answer = api.AnswerWaitRequest(id=wait.id, answer_json=dump_json(reply.answer), is_error=reply.is_error)
            answer.request_id = self._request_id
            await link.call("AnswerWait", answer)
            return
        if reply.decision is None:
            raise inputs.invalid("decision", "an approval takes approve, reject, skip or already_done")
        decided = api.DecideApprovalRequest(
            id=wait.id,
            decision=pb.Decision.Value(f"DECISION_{reply.decision.upper()}"),
            note=reply.note or self._text,
            arguments_json="" if reply.arguments is None else dump_json(reply.arguments),
            request_id=self._request_id,
        )
        await link.call("DecideApproval", decided)


def _file(field: str, part: a2a.Part) -> kinds.Part:
    try:
        if part.HasField("raw"):
            return inputs.file_part(field, part.raw, part.media_type, part.filename)
        if part.url[:5].lower() != "data:":
            raise inputs.unsupported(field, "Runyard fetches no URL for a caller; send the content as `raw`")
        return inputs.encoded_part(field, part.url, part.media_type, part.filename)
    except InvalidArgument as error:
        raise ContentTypeNotSupportedError(error.message) from None
