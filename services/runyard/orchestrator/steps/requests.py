"""Model requests in the log. Each is kept as what it adds, so a run's storage grows with what is new in it."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from itertools import takewhile

from google.protobuf.message import Message as Proto

from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.message_pb2 import Attachment, Message, Part, ToolDefinition
from runyard.v1.router_pb2 import GenerateRequest

_NOT_OF_THE_HEAD = ("messages", "history_length", "allowance", "tools", "call_id")


def _digest(message: Proto) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()


class RequestWriter:
    """It learns what the log holds only from the log, so it goes on where a former owner's left off."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._pinned = spec, {tool.name: tool for tool in spec.tools}
        self._entries_read = self._message_count = 0
        self._messages: dict[bytes, int] = {}
        self._heads: dict[bytes, int] = {}
        self._last: dict[str, list[int]] = {}

    def _catch_up(self, entries: Sequence[LogEntry]) -> None:
        for entry in entries[self._entries_read :]:
            for message in entry.messages:
                self._messages.setdefault(_digest(message), self._message_count)
                self._message_count += 1
            if entry.HasField("request"):
                logged = entry.request
                if logged.HasField("new_head"):
                    self._heads[_digest(logged.new_head)] = logged.head
                self._last[entry.scope] = [*self._last.get(entry.scope, [])[: logged.shared], *logged.messages]
        self._entries_read = len(entries)

    def write(self, request: GenerateRequest, entry: LogEntry, scope: str, entries: Sequence[LogEntry]) -> None:
        """Puts the request in an entry that must be the next after `entries`."""
        self._catch_up(entries)
        logged, head, numbers = entry.request, self._head_of(request), []
        logged.history_length, logged.head = request.history_length, self._heads.get(_digest(head), len(self._heads))
        if logged.head == len(self._heads):
            logged.new_head.CopyFrom(head)
        for message in map(self._without_attachments, request.messages):
            if (number := self._messages.get(_digest(message))) is None:
                number = self._message_count + len(entry.messages)
                entry.messages.add().CopyFrom(message)
            numbers.append(number)
        pairs = zip(numbers, self._last.get(scope, ()), strict=False)
        logged.shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        logged.messages.extend(numbers[logged.shared :])

    def _head_of(self, request: GenerateRequest) -> GenerateRequest:
        fields = {field.name: value for field, value in request.ListFields() if field.name not in _NOT_OF_THE_HEAD}
        tools = (
            ToolDefinition(name=each.name) if each == self._pinned.get(each.name) else each for each in request.tools
        )
        return GenerateRequest(**fields, tools=tools)

    def _without_attachments(self, message: Message) -> Message:
        """The spec already holds the run's attachments, so the log has a stub for each, named by its position there."""
        given = self._spec.request.attachments
        if not (given and any(part.HasField("attachment") for part in message.parts)):
            return message
        places = (
            next((at for at, each in enumerate(given) if each == part.attachment), None) for part in message.parts
        )
        parts = (
            part if at is None else Part(attachment=Attachment(name=str(at)))
            for part, at in zip(message.parts, places, strict=True)
        )
        return Message(speaker=message.speaker, parts=parts)


class RequestReader:
    def __init__(self, spec: RunSpec, entries: Sequence[LogEntry]) -> None:
        self._spec, self._entries = spec, entries
        self._messages = [message for entry in entries for message in entry.messages]
        self._heads = [entry.request.new_head for entry in entries if entry.request.HasField("new_head")]

    def read(self, started: LogEntry) -> GenerateRequest:
        numbers: list[int] = []
        for entry in self._entries[: started.event.sequence]:
            if entry.scope == started.scope and entry.HasField("request"):
                numbers[entry.request.shared :] = entry.request.messages
        request, pinned = deepcopy(self._heads[started.request.head]), {tool.name: tool for tool in self._spec.tools}
        request.history_length = started.request.history_length
        request.messages.extend(self._messages[number] for number in numbers)
        for tool in request.tools:
            if tool == ToolDefinition(name=tool.name) and tool.name in pinned:
                tool.CopyFrom(pinned[tool.name])
        for part in (part for message in request.messages for part in message.parts):
            if part.attachment.name.isdecimal() and not (part.attachment.data or part.attachment.media_type):
                part.attachment.CopyFrom(self._spec.request.attachments[int(part.attachment.name)])
        return request
