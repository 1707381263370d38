"""The messages of a client that keeps the conversation itself, as a request for a run."""

from collections.abc import Sequence
from typing import Any

from runyard.ext.text import dump_json
from runyard.kit.attachments import attached_to
from runyard.kit.messages import copy_into
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Message, Part, ToolCall, ToolResult
from runyard.v1.run_pb2 import CallerTool, CreateRunRequest

NO_RESULT = "The caller gave no result, so this call may or may not have taken effect."


def text_of(parts: Sequence[Part]) -> str:
    return "\n\n".join(part.text for part in parts if part.text)


def caller_tool(name: str, description: str | None, parameters: Any) -> CallerTool:
    return CallerTool(
        name=name, description=description or "", input_schema_json=dump_json(parameters) if parameters else ""
    )


class Transcript:
    def __init__(self) -> None:
        self.instructions: list[str] = []
        self._messages: list[Message] = []

    def add(self, role: str, parts: Sequence[Part]) -> None:
        """Neighbours by one speaker become one message, but for the user's: each of those may have started a run."""
        if role in ("system", "developer"):
            self.instructions.append(text_of(parts))
        elif parts := [part for part in parts if part.text or not part.HasField("text")]:
            speaker = {"user": SPEAKER_USER, "assistant": SPEAKER_ASSISTANT, "tool": SPEAKER_TOOL}[role]
            if role == "user" or not self._messages or self._messages[-1].speaker != speaker:
                self._messages.append(Message(speaker=speaker))
            copy_into(self._messages[-1].parts, parts)

    def add_call(self, call_id: str, tool: str, arguments: str) -> None:
        self.add("assistant", [Part(tool_call=ToolCall(id=call_id, tool=tool, arguments_json=arguments or "{}"))])

    def add_result(self, call_id: str, result: str, is_error: bool = False) -> None:
        self.add("tool", [Part(tool_result=ToolResult(call_id=call_id, result=result, is_error=is_error))])

    @property
    def news(self) -> list[Part]:
        """All that follows the assistant's last message."""
        starts = [at + 1 for at, message in enumerate(self._messages) if message.speaker == SPEAKER_ASSISTANT]
        return [part for message in self._messages[max(starts, default=0) :] for part in message.parts]

    @property
    def results(self) -> list[ToolResult]:
        return [part.tool_result for part in self.news if part.HasField("tool_result")]

    @property
    def last_told(self) -> str:
        told = (message for message in reversed(self._messages) if message.speaker == SPEAKER_ASSISTANT)
        return text_of(next(told, Message()).parts)

    def request(self) -> CreateRunRequest:
        history, said = list(self._messages), Message()
        if history and history[-1].speaker == SPEAKER_USER:
            said = history.pop()
        request = CreateRunRequest(input=text_of(said.parts), instructions="\n\n".join(filter(None, self.instructions)))
        copy_into(request.attachments, attached_to([said]))
        copy_into(request.history, _paired(history))
        return request


def _paired(messages: Sequence[Message]) -> list[Message]:
    """Clients trim histories and lose streams, and providers refuse a call or a result that lacks the other."""
    parts = [part for message in messages for part in message.parts]
    # Some servers number each message's calls from one, so the results of an id are taken in order.
    results: dict[str, list[ToolResult]] = {}
    for part in reversed(parts):
        if part.HasField("tool_result"):
            results.setdefault(part.tool_result.call_id, []).append(part.tool_result)
    paired = []
    for message in (message for message in messages if message.speaker != SPEAKER_TOOL):
        answers = Message(speaker=SPEAKER_TOOL)
        for call in (part.tool_call for part in message.parts if part.HasField("tool_call")):
            lost = ToolResult(call_id=call.id, result=NO_RESULT, is_error=True)
            given = results.get(call.id)
            answers.parts.add(tool_result=given.pop() if given else lost).tool_result.tool = call.tool
        paired += [message, answers] if answers.parts else [message]
    return paired
