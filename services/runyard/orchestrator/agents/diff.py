"""Compares two agents field by field."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.json_format import MessageToDict

from runyard.ext.text import dump_json
from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import FieldChange


def changes(before: Agent, after: Agent) -> list[FieldChange]:
    old, new = (dict(_leaves("", MessageToDict(agent, preserving_proto_field_name=True))) for agent in (before, after))
    return [
        FieldChange(field=field, before=old.get(field, ""), after=new.get(field, ""))
        for field in old | new
        if old.get(field) != new.get(field) and field != "version"
    ]


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(f"{path}.{name}" if path else name, item)
    elif isinstance(value, list) and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield path, value if isinstance(value, str) else dump_json(value)
