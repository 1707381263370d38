"""The shape of a history: what is kept of a run's messages, and how later runs are shown them."""

from collections.abc import Iterable, Iterator, Sequence

from runyard.ext.citations import with_sources_named
from runyard.ext.turns import references_only
from runyard.kit.attachments import attached_to, size_of
from runyard.kit.sql import column_text
from runyard.v1.memory_pb2 import Turn
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, Message, Part, ToolResult

NO_RESULT = "The run ended before this call gave a result."
TITLE_LENGTH = 80


def _says_something(part: Part) -> bool:
    return bool(part.text.strip()) or part.WhichOneof("kind") in ("attachment", "tool_call", "reference")


def well_formed(messages: Iterable[Message]) -> Iterator[Message]:
    """Follows each message that makes calls with exactly their results, and drops what providers refuse as empty."""
    steps: list[tuple[Message, dict[str, ToolResult]]] = []
    for message in messages:
        if message.speaker != SPEAKER_TOOL:
            steps.append((message, {}))
        elif steps:
            steps[-1][1].update(
                (part.tool_result.call_id, part.tool_result) for part in message.parts if part.HasField("tool_result")
            )
    for message, results in steps:
        if any(map(_says_something, message.parts)):
            yield message
        answers = [
            results.get(call.id) or ToolResult(call_id=call.id, tool=call.tool, result=NO_RESULT, is_error=True)
            for call in (part.tool_call for part in message.parts if part.HasField("tool_call"))
        ]
        if answers:
            yield Message(speaker=SPEAKER_TOOL, parts=[Part(tool_result=answer) for answer in answers])


def drop_attached_data(messages: Iterable[Message]) -> None:
    for attachment in attached_to(messages):
        attachment.ClearField("data")
        attachment.ClearField("stored")


def limit_attachments(messages: Sequence[Message], most_bytes: int) -> None:
    """Puts their names in place of those that have no data, and of the oldest past the limit."""
    for message in reversed(messages):
        for part in message.parts:
            if part.HasField("attachment"):
                most_bytes -= (size := size_of(part.attachment))
                if most_bytes < 0 or not size:
                    part.text = f"[The attachment {part.attachment.name!r} is no longer shown.]"


def for_later_runs(turn: Turn) -> Sequence[Message]:
    """Its messages, changed in place so that their citation marks name their documents, and its unfinished work."""
    for message in turn.messages if turn.sources else ():
        for part in message.parts:
            if part.text and message.speaker == SPEAKER_ASSISTANT:
                part.text = with_sources_named(part.text, turn.sources)
    return [*turn.messages, references_only(turn.unfinished_work)] if turn.unfinished_work else turn.messages


def text_of(message: Message) -> str:
    return "\n".join(part.text for part in message.parts if part.text)


def answer_of(turn: Sequence[Message]) -> str:
    return text_of(turn[-1]) if turn[-1].speaker == SPEAKER_ASSISTANT else ""


def clip(text: str, length: int) -> str:
    """Keeps both ends, and cuts between words, so that personal data is not left in halves that redaction misses."""
    if len(text) <= length:
        return text
    head, tail = text[: length * 2 // 3], text[len(text) - length // 3 + 3 :]
    return f"{head.rpartition(' ')[0] or head} … {tail.partition(' ')[2] or tail}"


def title_of(turn: Sequence[Message]) -> str:
    opening = text_of(turn[0]) or next((part.attachment.name for part in turn[0].parts), "")
    title = " ".join(opening.lstrip()[: TITLE_LENGTH * 10].split())
    return column_text(title if len(title) <= TITLE_LENGTH else title[: TITLE_LENGTH - 1].rstrip() + "…")
