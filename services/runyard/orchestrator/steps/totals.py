"""What a run's steps add up to. Each step adds its own part as it takes in an entry."""

from collections.abc import Callable
from dataclasses import dataclass, field

from runyard.kit.messages import add_usage
from runyard.orchestrator.steps.citing import Citations
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.memory_pb2 import AgentActivity, Position
from runyard.v1.message_pb2 import Message, ToolResult, Usage, Write
from runyard.v1.run_pb2 import Run


@dataclass(frozen=True)
class Said:
    """A message of the run's own exchange with its first agent, with the results of its calls by id."""

    message: Message
    # Each is made when asked for, since the log already holds its text.
    results: dict[str, Callable[[], ToolResult]] = field(default_factory=dict)


@dataclass(frozen=True)
class Recapped:
    """The first agent's latest compaction, if it covers all earlier turns. The next run then starts from it."""

    entry: LogEntry
    # Of the conversation as it was loaded.
    position: Position
    # How many messages of the run's own exchange it covers.
    said: int


class Totals:
    def __init__(self, first_agent: str) -> None:
        self.usage = Usage()
        self.citations = Citations()
        self.exchange: list[Said] = []
        self.recapped: Recapped | None = None
        # By the key of the step that made each.
        self.writes: dict[str, Write] = {}
        # The idempotency keys of calls that may or may not have taken effect.
        self.unknown_calls: set[str] = set()
        # Some call of this run has been in doubt, settled since or not.
        self.has_doubted = False
        # Addresses that a search gave.
        self.found_urls: set[str] = set()
        # What the user has said since the input: messages to the run, and answers to its questions.
        self.user_texts: list[str] = []
        # The keys that count towards the run's limits.
        self.tool_steps: set[str] = set()
        self.member_steps: set[str] = set()
        self.artifacts: dict[str, None] = {}
        self.model, self.truncated = "", False
        self.failovers = self.divergences = 0
        self._activity = {first_agent: AgentActivity(agent=first_agent, invocations=1)}

    def activity(self, agent: str) -> AgentActivity:
        return self._activity.get(agent) or self._activity.setdefault(agent, AgentActivity(agent=agent))

    def spend(self, agent: str, usage: Usage) -> None:
        add_usage(self.usage, usage)
        add_usage(self.activity(agent).usage, usage)

    def writes_under(self, key: str) -> list[Write]:
        return [write for made_at, write in self.writes.items() if made_at.startswith(f"{key}/")]

    def describe(self, run: Run) -> None:
        run.usage.CopyFrom(self.usage)
        run.model, run.truncated, run.failovers = self.model, self.truncated, self.failovers
        run.divergences, run.unknown_outcomes = self.divergences, len(self.unknown_calls)
        del run.activity[:], run.artifacts[:]
        run.activity.extend(self._activity.values())
        run.artifacts.extend(self.artifacts)
        run.citations.extend(self.citations.hits)
