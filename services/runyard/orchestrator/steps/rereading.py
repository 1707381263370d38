"""`read_result`: an agent's way back to the texts that a summary stands for."""

import re
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress

from runyard.ext.loop import READ_RESULT
from runyard.ext.output import mismatch
from runyard.ext.text import dump_json, parse_json
from runyard.kit.errors import NotFound
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.call import not_run
from runyard.orchestrator.steps.texts import break_before, id_of, piece_of, text_of
from runyard.v1.memory_pb2 import GetConversationRequest
from runyard.v1.message_pb2 import APPROVER_NONE, EFFECT_READ, Message, Part, ToolDefinition
from runyard.v1.run_pb2 import ToolFinished

MOST_BYTES, EXCERPT_LENGTH = 32_000, 200
# A page must not start inside a word or number: redaction would not recognise half of an address or phone number.
_INSIDE_A_VALUE = re.compile(r"(?<=[\w@.+-])|(?<= )\d")

TOOL = ToolDefinition(
    name=READ_RESULT,
    description=(
        "Reads an earlier result or message of yours that is no longer shown. Give `find` to search them all, or `id` "
        "to read one. With neither, it lists them."
    ),
    input_schema_json=dump_json(
        {
            "type": "object",
            "properties": {
                "find": {"type": "string", "description": "Text to look for, as it was written."},
                "id": {"type": "string"},
                "offset": {"type": "integer", "minimum": 0, "description": "Where to go on, as the last answer said."},
            },
        }
    ),
    effect=EFFECT_READ,
    approval=APPROVER_NONE,
)


async def stored_turns(means: Means) -> AsyncGenerator[list[Message], None]:
    """The messages of the run's conversation, a page at a time."""
    request = GetConversationRequest(id=means.spec.request.conversation_id)
    with suppress(NotFound):
        while request.id:
            page = await means.call(means.peers.memory.GetConversation, request)
            for turn in page.turns:
                turn.messages.add(parts=[Part(reference=work) for work in turn.unfinished_work])
            yield [message for turn in page.turns for message in turn.messages]
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


async def answer(
    means: Means, arguments_json: str, left: Sequence[Message], with_conversation: bool, most_bytes: int
) -> ToolFinished:
    if problem := mismatch(TOOL.input_schema_json, arguments_json):
        return not_run(f"Bad arguments for {TOOL.name}: {problem}")
    arguments = parse_json(arguments_json)
    wanted, offset, most_bytes = arguments.get("id"), int(arguments.get("offset", 0)), min(most_bytes, MOST_BYTES)
    pattern = re.compile(re.escape(arguments.get("find", "")), re.IGNORECASE)
    lines: dict[str, str] = {}
    async with aclosing(stored_turns(means)) as pages:
        messages: Sequence[Message] | None = left
        while messages is not None:
            for origin, text in _texts(messages):
                if wanted and id_of(text) == wanted:
                    start = _first_match(text, pattern, offset)
                    return ToolFinished(result=_page(text, start, most_bytes))
                if not wanted and pattern.search(text):
                    start = break_before(text, _first_match(text, pattern, 0))
                    excerpt = piece_of(text, 4 * EXCERPT_LENGTH if pattern.pattern else EXCERPT_LENGTH, start)
                    name = id_of(text)
                    lines[name] = f"id {name}, {origin}, {len(text)} characters, at {start}: {dump_json(excerpt)}"
            messages = await anext(pages, None) if with_conversation else None
    if wanted:
        return not_run(f"No earlier text has the id {wanted!r}. Search with `find`.")
    return ToolFinished(result=_page("\n".join(lines.values()), offset, most_bytes) or "Nothing was found.")


def _first_match(text: str, pattern: re.Pattern[str], offset: int) -> int:
    return found.start() if (found := pattern.search(text, offset)) else offset


def _page(text: str, start: int, most_bytes: int) -> str:
    if _INSIDE_A_VALUE.match(text, start):
        start = break_before(text, start)
    end = start + len(piece := piece_of(text, most_bytes, start))
    return f"{piece}\n[It goes on at offset {end}, of {len(text)}.]" if end < len(text) else piece


def _texts(messages: Iterable[Message]) -> Iterator[tuple[str, str]]:
    """Each with where it came from."""
    calls: dict[str, str] = {}
    for message in messages:
        for part in message.parts:
            if part.HasField("tool_call"):
                calls[part.tool_call.id] = piece_of(part.tool_call.arguments_json, EXCERPT_LENGTH)
            elif part.HasField("tool_result"):
                if (result := part.tool_result).tool != TOOL.name:
                    yield f"from {result.tool} {calls.get(result.call_id, '')}", text_of(part)
            elif text := text_of(part):
                yield f"from {part.reference.source or part.reference.label}" if not part.text else "a message", text
