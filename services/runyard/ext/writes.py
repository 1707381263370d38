"""Writes, as a model is told of them and as two are compared."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from runyard.ext.text import dump_json, parse_json
from runyard.v1.message_pb2 import Write

MAX_SHOWN_LENGTH = 2000
MAX_COMPARED_DEPTH = 200
HEADING = "These calls have already been made. Do not repeat one unless it is needed a second time."


def _short(text: str) -> str:
    """Cut between words, so that personal data is not left in halves that redaction misses."""
    head = text[:MAX_SHOWN_LENGTH]
    return text if head == text else f"{head.rpartition(' ')[0] or head} …"


def told(writes: Iterable[Write]) -> str:
    """Empty if there are none. The result of a write of unknown outcome says that it is one."""
    lines = [f"- {write.tool} {_short(write.arguments_json)}: {_short(write.result)}" for write in writes]
    return "\n".join([HEADING, *lines]) if lines else ""


def with_writes(text: str, writes: Iterable[Write]) -> str:
    """For a member's output or error, which need not mention what the member did."""
    return f"{text}\n\n{listed}" if (listed := told(writes)) else text


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, float) and value.is_integer():
        return int(Decimal(repr(value)))
    return [_plain(item) for item in value] if isinstance(value, list) else value


def canonical(arguments_json: str) -> str:
    """The same for the same arguments, whatever their spacing and order, and whether 5 is written as 5.0."""
    try:
        return dump_json(_plain(parse_json(arguments_json or "{}", MAX_COMPARED_DEPTH)), sort_keys=True)
    except ValueError:
        return arguments_json
