"""The shape of a history: what is kept of a run's messages, and which of them a window holds."""

from collections.abc import Iterable, Sequence

from runyard.ext.citations import with_sources_named
from runyard.kit.sql import column_text
from runyard.v1.memory_pb2 import Turn
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Message, Part, ToolResult

NO_RESULT = "The run ended before this call gave a result."
TITLE_LENGTH = 80
# A short turn goes whole into a transcript; a long one is cut to about this many characters.
TRANSCRIPT_TURN_LENGTH = 4000


def _says_something(part: Part) -> bool:
    return bool(part.text.strip()) or part.WhichOneof("kind") in ("attachment", "tool_call", "reference")


def well_formed(messages: Iterable[Message]) -> list[Message]:
    """Follows each message that makes calls with exactly their results, and drops what providers refuse as empty."""
    steps: list[tuple[Message, dict[str, ToolResult]]] = []
    for message in messages:
        if message.speaker != SPEAKER_TOOL:
            steps.append((message, {}))
        elif steps:
            steps[-1][1].update(
                (part.tool_result.call_id, part.tool_result) for part in message.parts if part.HasField("tool_result")
            )
    kept = []
    for message, results in steps:
        if any(map(_says_something, message.parts)):
            kept.append(message)
        answers = [
            results.get(call.id) or ToolResult(call_id=call.id, tool=call.tool, result=NO_RESULT, is_error=True)
            for call in (part.tool_call for part in message.parts if part.HasField("tool_call"))
        ]
        if answers:
            kept.append(Message(speaker=SPEAKER_TOOL, parts=[Part(tool_result=answer) for answer in answers]))
    return kept


def _attached_bytes(message: Message) -> int:
    return sum(len(part.attachment.data) for part in message.parts if part.HasField("attachment"))


def drop_attached_data(messages: Iterable[Message]) -> None:
    for message in messages:
        for part in message.parts:
            if part.HasField("attachment"):
                part.attachment.ClearField("data")


def name_missing_attachments(messages: Iterable[Message]) -> None:
    for message in messages:
        for part in message.parts:
            if part.HasField("attachment") and not part.attachment.data:
                part.text = f"[The attachment {part.attachment.name!r} is no longer shown.]"


def for_later_runs(turn: Turn) -> Sequence[Message]:
    """Its messages, changed in place so that their citation marks name their documents."""
    for message in turn.messages if turn.sources else ():
        for part in message.parts:
            if part.text and message.speaker == SPEAKER_ASSISTANT:
                part.text = with_sources_named(part.text, turn.sources)
    return turn.messages


def fitted(turn: Sequence[Message], most_messages: int, most_bytes: int) -> Sequence[Message]:
    """The turn, or its question and as many of its last steps as fit, or nothing. Attachments are not weighed."""
    weights = [message.ByteSize() - _attached_bytes(message) for message in turn]
    weight = sum(weights)
    if len(turn) <= most_messages and weight <= most_bytes:
        return turn
    for start in range(1, len(turn)):
        if turn[start].speaker == SPEAKER_ASSISTANT and len(turn) - start < most_messages and weight <= most_bytes:
            return [turn[0], *turn[start:]]
        weight -= weights[start]
    return []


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


def transcript_of(turn: Sequence[Message]) -> str:
    lines = []
    for message in turn:
        for part in message.parts:
            if part.text:
                speaker = "User" if message.speaker == SPEAKER_USER else "Assistant"
                lines.append(f"{speaker}: {clip(part.text, TRANSCRIPT_TURN_LENGTH // 2)}")
            elif part.HasField("attachment"):
                lines.append(f"User attached {part.attachment.name}")
            elif part.HasField("tool_call"):
                lines.append(f"Assistant called {part.tool_call.tool} {clip(part.tool_call.arguments_json, 300)}")
            elif part.HasField("tool_result"):
                outcome = "failed" if part.tool_result.is_error else "gave"
                lines.append(f"{part.tool_result.tool} {outcome}: {clip(part.tool_result.result, 500)}")
    return clip("\n".join(lines), TRANSCRIPT_TURN_LENGTH)
