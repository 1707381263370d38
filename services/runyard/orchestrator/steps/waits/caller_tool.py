"""A call to a tool that the caller's own code answers."""

from runyard.ext.schemas import compile_schema
from runyard.ext.text import dump_json, parse_json
from runyard.orchestrator.steps.call import unknown
from runyard.orchestrator.steps.waits.kind import Kind
from runyard.v1.message_pb2 import APPROVER_NONE, EFFECT_WRITE, WAIT_KIND_CALLER_TOOL, ToolDefinition
from runyard.v1.run_pb2 import WAIT_END_ANSWERED, CallerTool, ToolFinished, Wait


def definition_of(tool: CallerTool) -> ToolDefinition:
    """Raises ValueError for a bad schema. Nobody knows what such a tool does, so it counts as a write."""
    schema = tool.input_schema_json or "{}"
    compile_schema(schema)
    if (whole := {"type": "object", **parse_json(schema)})["type"] != "object":
        raise ValueError("its type must be object")
    return ToolDefinition(
        name=tool.name,
        description=tool.description,
        input_schema_json=dump_json(whole),
        effect=EFFECT_WRITE,
        approval=APPROVER_NONE,
        waits=WAIT_KIND_CALLER_TOOL,
    )


class CallerTools(Kind):
    kind = WAIT_KIND_CALLER_TOOL

    def outcome(self, wait: Wait) -> ToolFinished:
        if wait.end == WAIT_END_ANSWERED:
            return super().outcome(wait)
        return unknown(f"It was handed to the caller, who gave no result. {wait.note}")


KIND = CallerTools()
