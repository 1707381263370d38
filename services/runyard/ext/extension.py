"""What an extension adds, and how those of several are merged."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Protocol, TypeVar

from runyard.ext.providers import Provider
from runyard.ext.sources import Source
from runyard.ext.strategies import Strategy
from runyard.ext.tools import Tool
from runyard.v1.agent_pb2 import Agent, Trigger

T = TypeVar("T")


class ExtensionError(Exception):
    """An extension is at fault, so the process must not start."""


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """An agent together with the strategy and the tools that were made for it, as from another framework's agent."""

    agent: Agent
    strategy: Strategy
    tools: Sequence[Tool] = ()
    # `*` means all.
    tenants: Sequence[str] = ("default",)


class Extension:
    """A file or module calls one of these `extension`, or a package names it in the group `runyard.extensions`."""

    def __init__(
        self,
        name: str,
        tools: Iterable[Tool] = (),
        strategies: Iterable[Strategy] = (),
        providers: Iterable[Provider] = (),
        sources: Iterable[Source] = (),
        agents: Iterable[Agent | Bundle] = (),
        triggers: Iterable[Trigger] = (),
    ) -> None:
        self.name = name
        self.tools = _all_of("tools", tools, Tool, "made with @tool(...)")
        self.strategies = _all_of("strategies", strategies, Strategy, "made with @strategy")
        self.providers, self.sources, self.triggers = list(providers), list(sources), list(triggers)
        self.agents: list[Agent] = []
        # Whom an agent serves, where that is not every tenant.
        self.tenants_of: dict[str, Sequence[str]] = {}
        for agent in _all_of("agents", agents, Agent | Bundle, "a runyard.ext.Agent, or made with durable(...)"):
            self.agents.append(agent.agent if isinstance(agent, Bundle) else agent)
            if isinstance(agent, Bundle):
                self.tools += agent.tools
                self.strategies.append(agent.strategy)
                self.tenants_of[agent.agent.name] = agent.tenants


def _all_of(field: str, given: Iterable[T], kind: type | UnionType, wanted: str) -> list[T]:
    items = list(given)
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise ExtensionError(f"{field}[{index}] must be {wanted}")
    return items


class Named(Protocol):
    @property
    def name(self) -> str: ...


Item = TypeVar("Item", bound=Named)


def collect(kind: str, extensions: Iterable[Extension], pick: Callable[[Extension], Iterable[Item]]) -> dict[str, Item]:
    """Everything of one kind, by name. A name given twice is an error that names both givers."""
    items: dict[str, Item] = {}
    givers: dict[str, str] = {}
    for extension in extensions:
        for item in pick(extension):
            if item.name in items:
                raise ExtensionError(
                    f"{kind} {item.name!r} is defined by both {givers[item.name]} and {extension.name}"
                )
            items[item.name], givers[item.name] = item, extension.name
    return items
