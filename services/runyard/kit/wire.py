"""Walks a protobuf message in its wire form, without building it."""

from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def fields(wire: bytes | memoryview, kind: Descriptor, least: int = 0) -> Iterator[tuple[int, int] | None]:
    """One for each field at any depth: the span of a string or of bytes, or else None.

    It does not look into what is shorter than `least`. Raises LookupError for some that is no message.
    """
    position, open_messages = 0, [(len(wire), kind)]
    while open_messages:
        end, kind = open_messages[-1]
        if position >= end:
            open_messages.pop()
            continue
        span, (tag, position) = None, _varint(wire, position)
        if tag & 7 == _VARINT:
            _, position = _varint(wire, position)
        elif tag & 7 != _DELIMITED:
            position += _FIXED_BYTES[tag & 7]
        else:
            length, start = _varint(wire, position)
            position = start + length
            if length >= least:
                if (field := kind.fields_by_number.get(tag >> 3)) and field.message_type:
                    open_messages.append((position, field.message_type))
                    position = start
                else:
                    span = start, position
        yield span


def _varint(wire: bytes | memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, position = wire[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise LookupError("a number has no end")
