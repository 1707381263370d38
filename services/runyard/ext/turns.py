"""The messages that strategies add to a conversation."""

from collections.abc import Iterable, Sequence

from runyard.ext.strategies import Reply
from runyard.v1.message_pb2 import (
    SPEAKER_ASSISTANT,
    SPEAKER_TOOL,
    SPEAKER_USER,
    Message,
    Part,
    Reference,
    ToolResult,
)


def user_says(text: str, references: Iterable[Reference] = ()) -> Message:
    return Message(speaker=SPEAKER_USER, parts=[*(Part(reference=item) for item in references), Part(text=text)])


def references_only(references: Iterable[Reference]) -> Message:
    return Message(speaker=SPEAKER_USER, parts=[Part(reference=item) for item in references])


def assistant_says(text: str) -> Message:
    # Providers refuse an empty turn.
    return Message(speaker=SPEAKER_ASSISTANT, parts=[Part(text=text.strip() or "(no answer)")])


def as_said(reply: Reply) -> Message:
    return reply.message if reply.text.strip() or reply.tool_calls else assistant_says("")


def tools_say(results: Iterable[ToolResult]) -> Message:
    message = Message(speaker=SPEAKER_TOOL)
    for result in results:
        message.parts.add().tool_result.CopyFrom(result)
    return message


def joined(outputs: Sequence[tuple[str, str]]) -> str:
    """Several outputs, each under its giver's name. A lone one stands as it is."""
    if len(outputs) == 1:
        return outputs[0][1]
    return "\n\n".join(f"## {name}\n\n{output}" for name, output in outputs)
