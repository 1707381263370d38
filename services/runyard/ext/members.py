"""An agent's members, called outright or offered to its model as tools."""

from collections import Counter
from collections.abc import Coroutine
from functools import partial
from typing import Any

from runyard.ext.loop import CallFailed, OwnTool
from runyard.ext.strategies import MemberFailed, RunContext
from runyard.ext.text import clean, dump_json, parse_json
from runyard.ext.writes import canonical, with_writes
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import ToolDefinition

TASK = {"type": "string", "description": "The task, with all that is needed for it. The agent sees nothing else."}
TASK_SCHEMA = dump_json({"type": "object", "properties": {"input": TASK}, "required": ["input"]})

TWIN = "This response holds the same task more than once, and it was handed over only once. See the first one's result."


def members_of(run: RunContext) -> list[str]:
    """The members' names, in order and without the coordinator."""
    return [reference.partition("@")[0] for reference in run.agent.members]


class Members:
    """Calls members under keys that follow the order of the calls: `writer`, `writer:2` and so on."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._calls = Counter[str]()
        self._handed_over: set[tuple[int, str, str]] = set()

    def _next_key(self, name: str) -> str:
        self._calls[name] += 1
        # A bare number is a model step's key.
        first = self._calls[name] == 1 and not name.isdecimal()
        return name if first else f"{name}:{self._calls[name]}"

    def call(self, name: str, input: str) -> Coroutine[Any, Any, str]:
        return self._run.member(self._next_key(name), name, input)

    def as_tools(self) -> list[OwnTool]:
        return [OwnTool(self._definition(name), partial(self._delegate, name)) for name in members_of(self._run)]

    def _definition(self, name: str) -> ToolDefinition:
        member = self._run.members[name]
        description = f"Hands a task to the agent {name}. {member.description}".strip()
        schema = member.input_schema_json if _takes_object(member) else TASK_SCHEMA
        return ToolDefinition(name=name, description=description, input_schema_json=schema)

    async def _delegate(self, name: str, step: int, arguments: str) -> str:
        member = self._run.members[name]
        task, key = task_from(member, arguments) or self._run.input, self._next_key(name)
        # Side by side, neither would know of the other's writes.
        if (errand := (step, name, canonical(task))) in self._handed_over and (member.tools or member.members):
            return TWIN
        self._handed_over.add(errand)
        try:
            return with_writes(await self._run.member(key, name, task), self._run.writes(key))
        except MemberFailed as failure:
            raise CallFailed(f"{failure.reason}: {failure.message}") from failure


def _takes_object(member: Agent) -> bool:
    return bool(member.input_schema_json) and parse_json(member.input_schema_json).get("type") == "object"


def task_from(member: Agent, arguments: str) -> str:
    """A member's input: a lone text argument as it stands, and anything else as JSON."""
    try:
        values = parse_json(arguments)
    except ValueError as error:
        raise CallFailed(f"the arguments are not JSON: {error}") from None
    if isinstance(values, dict) and len(values) <= 1 and not _takes_object(member):
        task = next(iter(values.values()), "")
        return clean(task) if isinstance(task, str) else arguments
    return arguments
