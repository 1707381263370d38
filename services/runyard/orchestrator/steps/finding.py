"""`tool_search`: how an agent comes by its tools when it has more than a request should hold.

Its run pins only their names. A definition is pinned in the log when the tool is first found or called.
"""

from collections.abc import Awaitable, Callable, Sequence

from google.protobuf import json_format

from runyard.ext.schemas import describe, fitted, schema_problems
from runyard.ext.text import dump_json, parse_json
from runyard.orchestrator.engine.branches import current_fork
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.call import RecordedCall, not_run
from runyard.v1.message_pb2 import APPROVER_NONE, EFFECT_READ, ToolCall, ToolDefinition
from runyard.v1.run_pb2 import ToolFinished
from runyard.v1.tool_pb2 import SearchToolsRequest, SearchToolsResponse

FOUND_AT_ONCE = 10
SUMMARY_LENGTH = 200
NOTHING = "No tool was found. Try other words."
# The definitions that one request may hold, however few they are.
OFFERED_BYTES = 128 * 1024

SEARCH = ToolDefinition(
    name="tool_search",
    description=(
        "You have many more tools than are shown. This finds them, and what it finds can be called from then on. "
        "Search before you say that something cannot be done."
    ),
    input_schema_json=dump_json(
        {
            "type": "object",
            "properties": {
                "query": {
                    "type": "string",
                    "minLength": 1,
                    "maxLength": 1000,
                    "description": "A few words for one action, such as `list open issues`, or a tool's name.",
                }
            },
            "required": ["query"],
        }
    ),
    effect=EFFECT_READ,
    approval=APPROVER_NONE,
)


def _fit(tools: Sequence[ToolDefinition], most: int) -> bool:
    return len(tools) <= most and sum(tool.ByteSize() for tool in tools) <= OFFERED_BYTES


def to_pin(tools: Sequence[ToolDefinition], listed: Sequence[str], most: int) -> Sequence[ToolDefinition]:
    """The definitions that a run starts with: all of them, if they fit one request.

    Otherwise it is the search, with the tools that the agent lists by name and not by a glob, if those fit.
    """
    if _fit(tools, most):
        return tools
    named = [tool for tool in tools if tool.name in listed]
    return [*(named if _fit(named, most - 1) else (tool for tool in named if tool.waits)), SEARCH]


class AgentTools:
    """What one agent may call, and which of that its model is shown."""

    def __init__(
        self, means: Means, names: Sequence[str], record: Callable[[str, Callable[[], Awaitable[str]]], Awaitable[str]]
    ) -> None:
        self._means, self._record = means, record
        pinned = {tool.name: tool for tool in means.spec.tools}
        self._pinned = [pinned[name] for name in names if name in pinned]
        self._unpinned = [name for name in names if name not in pinned]
        # The latest is last.
        self._found: dict[str, ToolDefinition] = {}
        self.known: dict[str, ToolDefinition] = {tool.name: tool for tool in self._pinned}

    @property
    def offered(self) -> list[ToolDefinition]:
        """What was found long ago gives way to what was found since, and can still be called."""
        found = list(self._found.values())
        while len(found) > FOUND_AT_ONCE and not _fit([*self._pinned, *found], self._means.limits.offered_tools):
            del found[0]
        return [*self._pinned, *found]

    def is_search(self, call: ToolCall) -> bool:
        return self.known.get(call.tool) == SEARCH

    async def search(self, key: str, step: RecordedCall) -> None:
        try:
            arguments = fitted(SEARCH.input_schema_json, parse_json(step.call.arguments_json))
            if problems := schema_problems(SEARCH.input_schema_json, arguments):
                raise ValueError(describe(problems))
        except ValueError as error:
            outcome = not_run(f"Bad arguments for {SEARCH.name}: {error}")
        else:
            names = [name for name in (*self.known, *self._unpinned) if name != SEARCH.name]
            found = await self._find(
                key, SearchToolsRequest(among=names, query=arguments["query"], limit=FOUND_AT_ONCE)
            )
            lines = [f"{tool.name}: " + tool.description.partition("\n")[0][:SUMMARY_LENGTH] for tool in found]
            outcome = ToolFinished(result="\n".join(["You can now call these:", *lines]) if found else NOTHING)
        if not step.finished:
            step.finish(outcome)

    async def load(self, key: str, calls: Sequence[ToolCall]) -> None:
        """For calls that no search in this run led to, such as a graph's, or one that an earlier turn found."""
        # After a restart, branches may come in another order, so one cannot rely on what another has found.
        pinned = () if current_fork.get() else self.known
        if names := [call.tool for call in calls if call.tool in self._unpinned and call.tool not in pinned]:
            await self._find(key, SearchToolsRequest(among=names))

    async def _find(self, key: str, request: SearchToolsRequest) -> Sequence[ToolDefinition]:
        async def ask() -> str:
            reply = await self._means.call(self._means.peers.tool.SearchTools, request)
            return json_format.MessageToJson(reply, indent=None)

        recorded = await self._record(f"{key}/@tools", ask)
        found = json_format.Parse(recorded, SearchToolsResponse(), ignore_unknown_fields=True).tools
        offered = {tool.name for tool in self.offered}
        for tool in found:
            # One that is on offer keeps its place, so that the request changes no more than it must.
            if tool.name not in offered:
                self._found.pop(tool.name, None)
                self._found[tool.name] = self.known.setdefault(tool.name, tool)
        return found
