"""Files of cases: JSON Lines with the fields of an agent's `examples`, and the line of each kept for errors."""

import json
import re
import sys
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any, Self

from google.protobuf.descriptor import FieldDescriptor

from runyard.cli.agent_files import JSON_INPUTS, as_written
from runyard.cli.command import Mistake
from runyard.cli.terminal import inert_json
from runyard.ext.text import clean, dump_json, parse_json, suggest
from runyard.kit.text_files import no_break_hint, read_as
from runyard.v1.agent_pb2 import Example

MAX_FILE_BYTES = 32 * 2**20
MAX_CASES = 5000
MAX_FAULTS = 50
# Likely causes of a line that is not JSON.
_HINTS = {
    r"^\s*(#|//|```)": "; JSON Lines has no comments or Markdown fences",
    r"[{,:] ?“": "; use straight quotes",
    r", ?([]}]|$)": "; look for a comma after a last item",
}


class _Number(float):
    """Remembers how it was typed, so that `1.10` stays that where text is meant."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class CaseFile:
    """Any fault raises one Mistake that lists them all."""

    def __init__(self, path: Path) -> None:
        self.cases: list[Example] = []
        # The line of each case.
        self.lines: list[int] = []
        self._path, faults, text = path, [], _read(path)
        if text.lstrip().startswith("["):
            raise Mistake(
                f"{path}: this is a JSON list, and JSON Lines has one object on each line: jq -c '.[]' {path}"
            )
        # Not `splitlines`, which also breaks at characters that JSON allows inside a text.
        for number, line in enumerate(text.split("\n"), 1):
            if not (line := line.strip("\ufeff\x1a").rstrip()):
                continue
            if len(self.cases) == MAX_CASES:
                raise Mistake(f"{path}: a test may have at most {MAX_CASES} cases")
            try:
                self.cases.append(_parse(line))
                self.lines.append(number)
            except ValueError as error:
                faults.append(f"{path}:{number}: {error}")
            if len(faults) == MAX_FAULTS:
                raise Mistake(*faults, f"{path}: the lines after {number} were not read")
        if faults or not self.cases:
            raise Mistake(*faults or [f"{path}: it holds no case"])

    def locate(self, faults: Mapping[str, str]) -> list[str]:
        """Names the line and field of faults that the server gave by request path."""

        def line_of(match: re.Match[str]) -> str:
            return f"{self._path}:{self.lines[int(match[1])]}: "

        places = (re.sub(r"^cases\[(\d+)\]\.?", line_of, path).removesuffix("_json") for path in faults)
        return [f"{place}: {fault}" for place, fault in zip(places, faults.values(), strict=True)]


def to_line(example: Example) -> str:
    """For standard output, and so with escapes where that is not Unicode."""
    escaped = not (sys.stdout.encoding or "utf").lower().startswith("utf")
    return inert_json(json.dumps(as_written(example), ensure_ascii=escaped))


def _read(path: Path) -> str:
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise Mistake(f"{path}: a file of cases may hold at most {MAX_FILE_BYTES >> 20} MiB")
    try:
        return read_as(data, json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Mistake(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None


def _parse(line: str) -> Example:
    try:
        parse_json(line)  # For its limits on nesting and numbers.
    except json.JSONDecodeError as error:
        known = (hint for pattern, hint in _HINTS.items() if re.search(pattern, line))
        hint = no_break_hint(line.encode()) or next(known, "; each line must hold one whole object")
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"not JSON: {cause}{hint}") from None
    example = Example()
    _fill(example, json.loads(line, parse_float=_Number, object_pairs_hook=_without_repeats), "")
    return example


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"{key[:100]}: it is given twice")
        entries[key] = value
    return entries


def _entries(value: Any, path: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{path}: expected an object, in braces".removeprefix(": "))
    return value


def _fill(message: Any, given: Any, parent: str) -> None:
    fields = {field.name.removesuffix("_json"): field for field in message.DESCRIPTOR.fields}
    # The API's own spellings too.
    spellings = fields | {name: field for field in fields.values() for name in (field.name, field.json_name)}
    seen: dict[object, str] = {}
    for key, value in _entries(given, parent).items():
        path = f"{parent}.{key[:100]}".removeprefix(".")
        if (field := spellings.get(key)) is None:
            hint = suggest(key.casefold(), fields) or f"; the keys are {', '.join(fields)}"
            raise ValueError(f"{path}: unknown key{hint}")
        if value is not None:
            if (other := seen.setdefault(field.containing_oneof or field, key)) != key:
                raise ValueError(f"{path}: it cannot be given together with {other}")
            _set(message, field, value, path)


def _set(message: Any, field: FieldDescriptor, value: Any, path: str) -> None:
    target = getattr(message, field.name)
    if isinstance(target, MutableMapping):
        target.update({clean(key): _text(each, f"{path}.{key}") for key, each in _entries(value, path).items()})
    elif field.is_repeated:
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            if field.message_type:
                _fill(target.add(), item, f"{path}[{index}]")
            else:
                target.append(_text(item, f"{path}[{index}]"))
    elif field.message_type:
        target.SetInParent()
        _fill(target, value, path)
    elif isinstance(target, bool):
        if not isinstance(value, bool):
            raise ValueError(f"{path}: expected true or false")
        setattr(message, field.name, value)
    elif isinstance(value, dict | list) and (field.name.endswith("_json") or field.full_name in JSON_INPUTS):
        setattr(message, field.name, clean(json.dumps(value, ensure_ascii=False)))
    else:
        setattr(message, field.name, _text(value, path))


def _text(value: Any, path: str) -> str:
    if value is None or isinstance(value, dict | list):
        raise ValueError(f"{path}: expected text")
    return clean(value) if isinstance(value, str) else value.text if isinstance(value, _Number) else dump_json(value)
