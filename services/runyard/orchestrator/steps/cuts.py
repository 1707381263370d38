"""Where a list of messages is cut when it outgrows its window, and what stays word for word.

A cut has three parts. The oldest messages are `covered` by a summary. A few of those are also `kept` as they were
written, since a summary may get the user's words wrong. The newest messages are left alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from runyard.ext.writes import told
from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.kit.tokens import estimate_message
from runyard.orchestrator.steps.texts import id_of, shortened, text_of
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Message, Part, Write

SUMMARY = "summary"
STANDING = "Standing instructions from the caller:\n"
LEAST_SHORTENED_BYTES = 300


@dataclass(frozen=True)
class Room:
    """In estimated tokens. A cut leaves far less than it takes to bring on the next, so that cuts are seldom."""

    window: int
    # What the instructions, the tools and the answer leave for messages.
    tokens: int

    @property
    def full(self) -> int:
        return self.tokens * 9 // 10

    @property
    def for_newest(self) -> int:
        return self.tokens // 8

    @property
    def for_summary(self) -> int:
        return self.tokens // 4

    @property
    def for_kept(self) -> int:
        return min(self.window // 4, self.tokens * 2 // 5)


# Where the model's is not known, or too small to plan for.
SOME_ROOM = Room(window=8000, tokens=6000)


@dataclass(frozen=True)
class Cut:
    # This many of the first messages are summarised.
    covered: int
    # What stays of them, by position.
    kept: dict[int, Message]
    writes: list[Write]


def size_of(messages: Iterable[Message]) -> int:
    return sum(map(estimate_message, messages))


def cut_conversation(messages: Sequence[Message], room: Room, most_messages: int) -> Cut:
    """Cuts a conversation's earlier turns down to about half of `most_messages`, before a run begins."""
    half = most_messages // 2
    start = _start_of_newest(messages, room.for_newest, half)
    said = _said(messages[:start])
    count = max(half - (len(messages) - start), most_messages // 10)
    latest = dict(list(said.items())[-count:] if count else [])
    asked = [position for position in said if messages[position].speaker == SPEAKER_USER]
    first = min(latest, default=start)
    # What stays must open with a question, not with the answer to one that has gone.
    if first < len(messages) and messages[first].speaker != SPEAKER_USER:
        latest |= {position: said[position] for position in [each for each in asked if each < first][-1:]}
    return _keeping(start, latest, max(asked, default=0), (), room)


def cut_task(messages: Sequence[Message], room: Room, history_length: int, writes: Sequence[Write]) -> Cut:
    """Cuts a run's own messages in mid-task. The last reply and its results stay, since the model has not read them."""
    task = next((at for at in range(history_length, len(messages)) if _said([messages[at]])), history_length)
    replies = (position for position, message in enumerate(messages) if message.speaker == SPEAKER_ASSISTANT)
    unseen = max(task, max(replies, default=0))
    start = min(unseen, _start_of_newest(messages, room.for_newest, len(messages)))
    cut = _keeping(start, _said(messages[:start]), task, writes, room)
    spare = room.full - room.for_summary - size_of(cut.kept.values()) - _size_of_writes(cut.writes)
    results = sum(len(message.parts) for message in messages[start:] if message.speaker == SPEAKER_TOOL)
    if not results or size_of(messages[start:]) <= spare:
        return cut
    # That last step is too large by itself. It is summarised too, and stays with its results shortened.
    share = max(spare * BYTES_PER_TOKEN // 2 // results, LEAST_SHORTENED_BYTES)
    last_step = {position: _with_short_results(messages[position], share) for position in range(start, len(messages))}
    return Cut(len(messages), cut.kept | last_step, cut.writes)


def fitting_writes(writes: Sequence[Write], tokens: int) -> list[Write]:
    """The latest that fit, and all of unknown outcome."""
    latest_first = []
    for write in reversed(writes):
        if write.outcome_unknown or (tokens >= 0 and (tokens := tokens - _size_of_writes([write])) >= 0):
            latest_first.append(write)
    return latest_first[::-1]


def _size_of_writes(writes: Sequence[Write]) -> int:
    return len(told(writes).partition("\n")[2].encode()) // BYTES_PER_TOKEN


def _start_of_newest(messages: Sequence[Message], tokens: int, count: int) -> int:
    """Where the newest messages start: as many as fit both bounds, with no call parted from its results."""
    start = len(messages)
    for position in reversed(range(max(0, len(messages) - count), len(messages))):
        if (tokens := tokens - estimate_message(messages[position])) < 0:
            break
        if messages[position].speaker != SPEAKER_TOOL:
            start = position
    return start


def _said(messages: Sequence[Message]) -> dict[int, Message]:
    """By position, the user's messages and the answers to them, without what was retrieved or thought."""
    said = {}
    for position, message in enumerate(messages):
        parts = [part for part in message.parts if part.text or part.HasField("attachment")]
        if parts and not any(part.HasField("tool_call") for part in message.parts):
            said[position] = Message(speaker=message.speaker, parts=parts)
    return said


def _keeping(covered: int, said: dict[int, Message], task: int, writes: Sequence[Write], room: Room) -> Cut:
    """Chooses what stays word for word, until the room for that is used up.

    The task comes first, then the caller's instructions, the user's latest messages, the writes and the answers.
    """
    kept: dict[int, Message] = {}
    left = room.for_kept

    def urgency(position: int) -> tuple[bool, int]:
        return said[position].parts[0].text.startswith(STANDING), position

    def take(speaker: int, down_to: int) -> None:
        nonlocal left
        for position in sorted(said.keys() - kept.keys(), key=urgency, reverse=True):
            if said[position].speaker == speaker and left - (size := estimate_message(said[position])) >= down_to:
                kept[position], left = said[position], left - size

    if task in said:
        kept[task] = _with_short_texts(said[task], max(left * BYTES_PER_TOKEN, LEAST_SHORTENED_BYTES))
        left -= estimate_message(kept[task])
    take(SPEAKER_USER, 0)
    listed = fitting_writes(writes, left)
    left -= _size_of_writes(listed)
    opening = min(kept, default=covered)
    said = {position: message for position, message in said.items() if position > opening}
    take(SPEAKER_ASSISTANT, room.for_kept // 3)
    return Cut(covered, dict(sorted(kept.items())), listed)


def _with_short_texts(message: Message, most_bytes: int) -> Message:
    parts = [Part(text=shortened(part.text, most_bytes)) if part.text else part for part in message.parts]
    return Message(speaker=message.speaker, parts=parts)


def _with_short_results(message: Message, most_bytes: int) -> Message:
    short = Message(speaker=message.speaker, parts=message.parts)
    for part in short.parts if short.speaker == SPEAKER_TOOL else ():
        part.tool_result.result = shortened(part.tool_result.result, most_bytes)
    return short


def transcript(messages: Iterable[Message]) -> Iterator[str]:
    """The messages as lines for a summary. An earlier summary is left out, since it is passed on by itself."""
    for message in messages:
        speaker = "User" if message.speaker == SPEAKER_USER else "Assistant"
        for part in message.parts:
            match part.WhichOneof("kind"):
                case "text":
                    yield f"{speaker}: {part.text}"
                case "attachment":
                    yield f"{speaker} attached {part.attachment.name!r}."
                case "tool_call":
                    yield f"Assistant called {part.tool_call.tool} with {part.tool_call.arguments_json}"
                case "tool_result":
                    outcome, text = "failed" if part.tool_result.is_error else "gave", text_of(part)
                    yield f"{part.tool_result.tool} {outcome} (id {id_of(text)}): {text}"
                case "reference" if part.reference.label != SUMMARY:
                    yield f"Reference [{part.reference.label}] {part.reference.source}: {part.reference.text}"
