"""Finds installed extensions and merges what they add."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Protocol, TypeVar

from runyard.ext.providers import Provider
from runyard.ext.sources import Source
from runyard.ext.strategies import Strategy
from runyard.ext.tools import Tool
from runyard.v1.agent_pb2 import Agent, Trigger


class ExtensionError(Exception):
    """An extension is at fault, so the process must not start."""


@dataclass(frozen=True)
class Extension:
    """A package names one of these in the `runyard.extensions` entry point group."""

    name: str
    tools: Sequence[Tool] = ()
    strategies: Sequence[Strategy] = ()
    providers: Sequence[Provider] = ()
    sources: Sequence[Source] = ()
    agents: Sequence[Agent] = ()
    triggers: Sequence[Trigger] = ()


def installed() -> list[Extension]:
    extensions = []
    for point in sorted(entry_points(group="runyard.extensions"), key=lambda point: point.name):
        try:
            extension = point.load()
        except Exception as error:
            raise ExtensionError(f"extension {point.name!r} ({point.value}) cannot be loaded: {error}") from error
        if not isinstance(extension, Extension):
            raise ExtensionError(f"extension {point.name!r} ({point.value}) is not a runyard.ext.Extension")
        extensions.append(extension)
    return extensions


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
