"""Helpers for saying what is wrong with an agent's definition."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from runyard.ext.strategies import Problems
from runyard.v1.agent_pb2 import Agent


def under(path: str, problems: Problems) -> Problems:
    return [(f"{path}.{field}", message) for field, message in problems]


def repeats(field: str, names: Iterable[str]) -> Problems:
    """`field` has `{}` where the index goes."""
    seen = Counter[str]()
    for index, name in enumerate(names):
        seen[name] += 1
        if name and seen[name] > 1:
            yield field.format(index), f"{name!r} is given twice"


def may_call(agent: Agent, tool: str) -> bool:
    return any(fnmatchcase(tool, listed) for listed in agent.tools)
