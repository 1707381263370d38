"""Protobuf's JSON form, with errors that name the field at fault."""

from collections.abc import Iterator
from typing import Any

import orjson
from google.protobuf import json_format
from google.protobuf.message import Message

from runyard.ext.text import suggest
from runyard.kit.errors import InvalidArgument

# json_format lets the last three through for some values, such as a lone surrogate in a key.
_FAILURES = (json_format.ParseError, ValueError, OverflowError, SystemError)


def to_json(message: Message) -> bytes:
    return orjson.dumps(json_format.MessageToDict(message))


def to_wire(kind: type[Message], values: dict[str, Any]) -> bytes:
    """An unknown field is refused: a misspelt limit must not be dropped in silence."""
    try:
        return json_format.ParseDict(values, kind()).SerializeToString()
    except _FAILURES:
        field, problem = next(_faults(kind(), values))
        raise InvalidArgument("BAD_REQUEST", f"{field}: {problem}", fields={field: problem}) from None


def _faults(message: Message, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    fields = {name: field for field in message.DESCRIPTOR.fields for name in (field.name, field.json_name)}
    for key, value in values.items():
        if (field := fields.get(key)) is None:
            yield key, f"unknown field{suggest(key, fields)}"
            continue
        try:
            json_format.ParseDict({key: value}, type(message)())
        except _FAILURES as error:
            inner = field.message_type
            if inner and inner.file.package == "runyard.v1" and not field.is_repeated and isinstance(value, dict):
                for path, problem in _faults(getattr(message, field.name), value):
                    yield f"{field.name}.{path}", problem
            yield field.name, str(error).partition(" field: ")[2] or str(error)
    yield "request", "it sets one field twice, or two of which only one may be set"
