"""Prompts for local models. Those whose template takes no tools are shown by example how to choose and use one."""

from collections.abc import Sequence
from typing import TypeAlias

from runyard.ext.text import parse_json
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Message, ToolDefinition, ToolResult
from runyard.v1.router_pb2 import GenerateRequest

Chat: TypeAlias = list[dict[str, str]]

ROLE = "You are a helpful AI assistant."
NO_TOOL = "chat"
# The examples use invented tools, so they favour none of the real ones.
EXAMPLE_TOOLS = {
    NO_TOOL: "Talks, writes and explains.",
    "weather": "Gives the weather in a city.",
    "send_email": "Sends an email.",
    "translate": "Translates text.",
}
CHOICES = [
    ("Tell me a joke.", NO_TOOL),
    ("Is it raining in Oslo?", "weather"),
    ("Who painted the Mona Lisa?", NO_TOOL),
    ("Email Bob that I am late.", "send_email"),
    ("Good morning", NO_TOOL),
    ("How do you say cat in Spanish?", "translate"),
    ("Explain what a volcano is.", NO_TOOL),
]
ARGUMENTS = [
    ("Tool: weather(city)\nRequest: Is it raining in Oslo?", '{"city": "Oslo"}'),
    ("Tool: plot(formula)\nRequest: What does (2 * x + 10) / 3 look like?", '{"formula": "(2 * x + 10) / 3"}'),
    ("Tool: play(title)\nRequest: Use the player to put on Blue Train.", '{"title": "Blue Train"}'),
]
ANSWERS = [
    ("How warm is it in Oslo?\n\nweather(Oslo) = 12 degrees", "It is 12 degrees in Oslo."),
    ("What is 5 miles in km?\n\nconvert(5 miles) = 8.05", "The result is 8.05."),
]
FAILURES = [("What is 5 zorks in km?\n\nconvert(5 zorks) failed: no such unit", "Sorry, I could not work that out.")]
READINGS = [
    (
        '<reference label="1" source="pool.md">\nThe pool opens at 7.\n</reference>\n\n'
        '<reference label="2" source="gym.md">\nThe gym has 12 bikes and is on the roof.\n</reference>\n\n'
        "Question: Where is the gym?",
        "The gym is on the roof.",
    )
]


def _chat(instructions: str, examples: Sequence[tuple[str, str]], question: str) -> Chat:
    turns = [("system", instructions)]
    for asked, answered in examples:
        turns += [("user", asked), ("assistant", answered)]
    return [{"role": role, "content": content} for role, content in [*turns, ("user", question)]]


def question_in(request: GenerateRequest) -> str:
    """The user's last words, without the references that come before them."""
    asked = next(message for message in reversed(request.messages) if message.speaker == SPEAKER_USER)
    return next((part.text for part in reversed(asked.parts) if part.text), "")


def choosing(question: str, tools: Sequence[ToolDefinition]) -> Chat:
    offered = EXAMPLE_TOOLS | {tool.name: tool.description.partition(". ")[0] for tool in tools}
    listing = "\n".join(f"{name}: {description}" for name, description in offered.items())
    return _chat(f"Name the tool for each request.\n{listing}", CHOICES, question)


def filling(question: str, tool: str, parameters: Sequence[str]) -> Chat:
    call = f"Tool: {tool}({', '.join(parameters)})\nRequest: {question}"
    return _chat("Write the tool's arguments as JSON.", ARGUMENTS, call)


def _references(message: Message) -> list[str]:
    return [part.text for part in message.parts if part.text.startswith("<reference ")]


def _content(message: Message) -> str:
    references = _references(message)
    text = "\n\n".join(part.text for part in message.parts if part.text and part.text not in references)
    # A small model answers from what it read last, so the best passage goes next to the question.
    return "\n\n".join([*reversed(references), f"Question: {text}"]) if references else text


def native(request: GenerateRequest) -> Chat:
    """mistralrs passes only a role and text to the template, so earlier calls go in the JSON that it reads back."""
    chat = [{"role": "system", "content": request.instructions}] if request.instructions else []
    for message in request.messages:
        if message.speaker == SPEAKER_TOOL:
            chat += [{"role": "tool", "content": part.tool_result.result} for part in message.parts]
            continue
        calls = [part.tool_call for part in message.parts if part.HasField("tool_call")]
        lines = [_content(message), *(f'{{"name": "{c.tool}", "arguments": {c.arguments_json}}}' for c in calls)]
        role = "assistant" if message.speaker == SPEAKER_ASSISTANT else "user"
        chat.append({"role": role, "content": "\n".join(filter(None, lines))})
    return chat


def answering(request: GenerateRequest) -> Chat:
    """Calls and their results become part of the user's turn, and turns strictly alternate."""
    chat: Chat = []
    arguments: dict[str, str] = {}
    for message in request.messages:
        role, text = "user", _content(message)
        if message.speaker == SPEAKER_TOOL:
            results = [part.tool_result for part in message.parts]
            text = "\n".join(_outcome(result, arguments.get(result.call_id, "")) for result in results)
        elif message.speaker == SPEAKER_ASSISTANT:
            calls = [part.tool_call for part in message.parts if part.HasField("tool_call")]
            role, arguments = "assistant", {call.id: _values(call.arguments_json) for call in calls}
            if calls:
                continue
        if chat and chat[-1]["role"] == role:
            chat[-1]["content"] += f"\n\n{text}"
        else:
            chat.append({"role": role, "content": text})
    return _chat(f"{ROLE} {request.instructions}".strip(), examples_for(request.messages[-1]), "")[:-1] + chat


def examples_for(last: Message) -> Sequence[tuple[str, str]]:
    if last.speaker == SPEAKER_TOOL:
        return FAILURES if all(part.tool_result.is_error for part in last.parts) else ANSWERS
    return READINGS if _references(last) else ()


def _outcome(result: ToolResult, arguments: str) -> str:
    return f"{result.tool}({arguments}) {'failed:' if result.is_error else '='} {result.result}"


def _values(arguments_json: str) -> str:
    try:
        return ", ".join(map(str, parse_json(arguments_json).values()))
    except (ValueError, AttributeError):
        return arguments_json
