"""Strategies: plain async functions that reach the world only through a run context.

To resume a run, its strategy is called again from the top, and steps that the log holds return at once. So a
strategy must choose its keys and its next step only from its agent, its input and earlier steps' results.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from runyard.ext.tools import ToolContext
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import Hit, Message, Reference, ToolCall, ToolDefinition, ToolResult, Usage, Write
from runyard.v1.run_pb2 import Approval, Artifact, Plan, Progress, Wait

T = TypeVar("T")
# What is wrong with a definition: pairs of a field's path and a message.
Problems: TypeAlias = Iterable[tuple[str, str]]


class RunFailed(Exception):
    """Fails the agent with a stable reason, such as PLAN_INVALID, and a message for people."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


class MemberFailed(RunFailed):
    """A member failed, after the writes that the message lists. Uncaught, it fails the agent that called it."""


@dataclass(frozen=True)
class Reply:
    message: Message
    text: str
    tool_calls: Sequence[ToolCall]
    model: str = ""
    usage: Usage = field(default_factory=Usage)


class RunContext(Protocol):
    """One agent's view of a run. A `key` names a step, and must be unique within this agent."""

    @property
    def agent(self) -> Agent: ...

    @property
    def input(self) -> str: ...

    @property
    def caller(self) -> ToolContext:
        """Whose run it is, as its tools are told. It has no `call_id`."""

    @property
    def max_steps(self) -> int:
        """How many model calls this agent may make. One more fails it with STEP_LIMIT."""

    @property
    def steps_left(self) -> int:
        """With none left, a write that the model asked for is not made, since the model could not hear of it."""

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

    async def tools(
        self,
        key: str,
        calls: Sequence[ToolCall],
        *,
        reason: str = "",
        vars: Mapping[str, str] | None = None,
        for_model: bool = False,
    ) -> list[ToolResult]:
        """Makes the calls side by side, as steps `KEY/tool/0` and on. `reason` is shown to whoever must approve.

        These calls get `vars` beside the run's. A write that a model asked for is not sent while the run holds an
        identical one that this model has not been told of. With `for_model`, calls that are not a reply's own count
        as asked for by the latest reply, as a plan's steps do.
        """

    async def retrieve(self, key: str, query: str, collections: Sequence[str] = ()) -> list[Reference]:
        """Searches these collections, or else the agent's."""

    async def member(self, key: str, name: str, input: str) -> str:
        """Runs a member with `key` as the prefix of its steps, and returns its output. May raise MemberFailed."""

    def writes(self, key: str) -> Sequence[Write]:
        """What the finished member or tool step of this key has changed, or may have."""

    async def steering(self, key: str) -> list[Message]:
        """The user's new messages, for the next model call. Until they are taken, no further call starts."""

    async def ask(self, key: str, question: str) -> Approval:
        """Waits for a person's decision. A rejection ends the run."""

    async def ask_user(self, key: str, prompt: str, options: Sequence[str] = ()) -> Wait:
        """Waits for the user's answer, which is a JSON string in `answer_json` if `end` says that there is one."""

    async def sleep(self, key: str, until: float | datetime) -> Wait:
        """Waits for so many seconds, or until a time that has a zone."""

    async def wait_for_event(self, key: str, name: str, timeout_seconds: float | None = None) -> Wait:
        """Waits for a `SendEvent` of this name, whose data is in `answer_json`."""

    async def record(self, key: str, work: Callable[[], Awaitable[str]]) -> str:
        """Does the work and logs its text for each resume. A crash in mid-work repeats it, so make no write."""

    async def remember(self, key: str, text: str) -> None:
        """Saves a fact in the user's long-term memory."""

    def emit(self, key: str, event: Plan | Progress | Artifact) -> None:
        """Shows watchers an event, once however often the run resumes."""

    async def gather(self, *branches: Coroutine[Any, Any, T]) -> list[T]:
        """Runs branches side by side. If one fails, those that wait are given up, and the rest end first."""


Function: TypeAlias = Callable[[RunContext], Awaitable[str]]
Check: TypeAlias = Callable[[Agent], Problems]


@dataclass(frozen=True)
class Strategy:
    name: str
    run: Function
    # Finds what is wrong with an agent that uses it, before that agent is published.
    problems: Check | None = None
    # It calls `steering` before each of its model calls, so its runs take `SteerRun`.
    steerable: bool = False


@overload
def strategy(function: Function) -> Strategy: ...
@overload
def strategy(*, problems: Check | None = None, steerable: bool = False) -> Callable[[Function], Strategy]: ...
def strategy(
    function: Function | None = None, *, problems: Check | None = None, steerable: bool = False
) -> Strategy | Callable[[Function], Strategy]:
    """Makes a strategy named after the function, which returns the agent's output.

    `problems` names what is wrong with an agent before it is published. A `steerable` strategy must call `steering`
    before each model call.
    """

    def make(function: Function) -> Strategy:
        return Strategy(function.__name__, function, problems, steerable)

    return make(function) if function else make
