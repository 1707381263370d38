"""Protobuf messages as tables for people, or as JSON."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from typing import Any

from google.protobuf import json_format
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from runyard.cli.command import Mistake, Session
from runyard.cli.terminal import ask, inert, interactive, note, one_line, write

DEFAULT_ROWS = 50
LAST_COLUMN_WIDTH = 70


def plain(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def write_json(value: Any, indent: int | None = 2) -> None:
    write(json.dumps(value, indent=indent, default=plain))


def report(session: Session, result: Any, text: str) -> None:
    if session.json:
        write_json(result)
    else:
        write(text)


def cell(message: Any, path: str) -> str:
    """The field at a dotted path, as a person would write it."""
    *parents, name = path.split(".")
    for parent in parents:
        message = getattr(message, parent)
    field, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    if name == "cost_usd" and getattr(message, "unpriced", False):
        return f"at least {_decimal(value)}" if value else "unknown"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={value[key]}" for key in sorted(value))
    if field.is_repeated:
        return ", ".join(value)
    if field.enum_type:
        prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
        known = field.enum_type.values_by_number.get(value)
        return str(known.name.removeprefix(prefix).lower().replace("_", " ")) if value and known else ""
    match value:
        case Timestamp():
            return f"{value.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M:%S %Z}" if value.seconds else ""
        case Duration():
            return f"{value.ToMilliseconds() / 1000:.1f} s"
        case Message():
            return "yes" if message.HasField(name) else ""
        case 0 if name.endswith("version"):
            return ""
        case bool():
            return "yes" if value else ""
        case float():
            return _decimal(value)
    return str(value)


def _decimal(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".")


def heading(path: str) -> str:
    return path.rpartition(".")[2].removesuffix("_json").replace("_", " ")


def write_rows(rows: Sequence[Sequence[str]]) -> None:
    rows = [[inert(text).replace("\n", " ") for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write("  ".join(map(str.ljust, row, widths)).rstrip())


def table(session: Session, items: Iterable[Message], columns: str, limit: int | None = None) -> None:
    """`columns` are field paths, separated by spaces. Only the last is ever cut."""
    items = iter(items)
    if session.json:
        write_json(list(itertools.islice(items, limit)))
        return
    paths = columns.split()
    shown = itertools.islice(items, limit or DEFAULT_ROWS)
    rows = [[cell(item, path) for path in paths] for item in shown]
    if not rows:
        note("Nothing to list.")
        return
    rows = [[*row[:-1], one_line(row[-1], LAST_COLUMN_WIDTH)] for row in rows]
    write_rows([[heading(path).upper() for path in paths], *rows])
    if next(items, None):
        note(f"There are more than {len(rows)}; use --limit or --json.")


def every(session: Session, method: Any, request: Message) -> Iterator[Any]:
    """The items of a paged list."""
    for page in session.client.pages(method, request):
        items = next(field for field in page.DESCRIPTOR.fields if field.is_repeated)
        yield from getattr(page, items.name)


def confirm(question: str, yes: bool) -> None:
    """For what cannot be undone."""
    if not yes and not interactive():
        raise Mistake(f"{question} It cannot be undone, so add --yes.")
    if not yes and ask(f"{question} It cannot be undone. [y/N]").lower() not in ("y", "yes"):
        raise Mistake("nothing was changed")
