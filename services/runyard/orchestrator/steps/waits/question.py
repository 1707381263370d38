"""A question to the user, from a model, a strategy or an MCP server."""

from typing import Any

from runyard.ext.text import dump_json
from runyard.kit.settings.core import Limits
from runyard.orchestrator.steps.waits.kind import Kind, waiting_tool
from runyard.v1.message_pb2 import WAIT_KIND_QUESTION
from runyard.v1.run_pb2 import ToolFinished, Wait

TOOL = waiting_tool(
    WAIT_KIND_QUESTION,
    "ask_user",
    "Asks the user a question, and waits for the answer. Use it when you cannot go on without knowing.",
    "question",
    question={"type": "string", "minLength": 1, "maxLength": 16_000},
    options={
        "type": "array",
        "items": {"type": "string", "minLength": 1, "maxLength": 1000},
        "maxItems": 100,
        "description": "If given, the answer is one of these.",
    },
)


class Questions(Kind):
    kind, tool = WAIT_KIND_QUESTION, TOOL

    def fill(self, wait: Wait, arguments: Any, limits: Limits) -> None:
        choice = {"enum": list(dict.fromkeys(arguments["options"]))} if arguments.get("options") else {}
        wait.prompt, wait.schema_json = arguments["question"], dump_json({"type": "string", **choice})

    def outcome(self, wait: Wait) -> ToolFinished:
        outcome = super().outcome(wait)
        if wait.is_error:
            outcome.result = f"The user declined to answer. {outcome.result.removeprefix('null')}".strip()
        return outcome


KIND = Questions()
