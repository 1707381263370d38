"""Strategies: plain async functions that reach the world only through a run context.

To resume a run, its strategy is called again from the top, and steps that the log holds return at once. So a
strategy must choose its keys and its next step only from its agent, its input and earlier steps' results.
"""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import Hit, Message, Reference, ToolCall, ToolDefinition, ToolResult
from runyard.v1.run_pb2 import Approval, Artifact, Plan, Progress

T = TypeVar("T")


class RunFailed(Exception):
    """Fails the agent with a stable reason, such as PLAN_INVALID, and a message for people."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


class MemberFailed(RunFailed):
    """A member failed. Uncaught, it fails the agent that called it."""


@dataclass(frozen=True)
class Reply:
    message: Message
    text: str
    tool_calls: Sequence[ToolCall]


class RunContext(Protocol):
    """One agent's view of a run. A `key` names a step, and must be unique within this agent."""

    @property
    def agent(self) -> Agent: ...

    @property
    def input(self) -> str: ...

    @property
    def max_steps(self) -> int:
        """How many model calls this agent may make. One more fails it with STEP_LIMIT."""

    @property
    def members(self) -> Mapping[str, Agent]:
        """The agent's members, in order, and then its coordinator, by name."""

    @property
    def tool_definitions(self) -> Sequence[ToolDefinition]:
        """The tools that this agent may call."""

    @property
    def citations(self) -> Sequence[Hit]:
        """What the run has retrieved so far. The first is cited as [1]."""

    async def context(self) -> list[Message]:
        """Earlier turns, then the input with its memories, documents and attachments. Assembled once."""

    async def model(
        self,
        key: str,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolDefinition] = (),
        instructions: str = "",
        output_schema_json: str = "",
        aside: bool = False,
    ) -> Reply:
        """Calls the agent's model. `instructions` follow the agent's own.

        `tools` may hold definitions that the strategy answers itself. An `aside`, such as a plan or a note, is
        neither streamed as text nor kept in the conversation.
        """

    async def tools(self, key: str, calls: Sequence[ToolCall], *, reason: str = "") -> list[ToolResult]:
        """Makes the calls side by side, as steps `KEY/tool/0` and on. `reason` is shown to whoever must approve."""

    async def retrieve(self, key: str, query: str, collections: Sequence[str] = ()) -> list[Reference]:
        """Searches these collections, or else the agent's."""

    async def member(self, key: str, name: str, input: str) -> str:
        """Runs a member with `key` as the prefix of its steps, and returns its output. May raise MemberFailed."""

    async def ask(self, key: str, question: str) -> Approval:
        """Waits for a person's decision. A rejection ends the run."""

    async def remember(self, key: str, text: str) -> None:
        """Saves a fact in the user's long-term memory."""

    def emit(self, key: str, event: Plan | Progress | Artifact) -> None:
        """Shows watchers an event, once however often the run resumes."""

    async def gather(self, *branches: Coroutine[Any, Any, T]) -> list[T]:
        """Runs branches side by side. All of them end before the first one's failure is raised."""


@dataclass(frozen=True)
class Strategy:
    name: str
    run: Callable[[RunContext], Awaitable[str]]


def strategy(function: Callable[[RunContext], Awaitable[str]]) -> Strategy:
    """Makes a strategy named after the function, which returns the agent's output."""
    return Strategy(function.__name__, function)
