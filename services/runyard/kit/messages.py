"""Small helpers over the API's messages."""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from runyard.v1.message_pb2 import Usage

M = TypeVar("M", bound=Message)

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# Prose has about four bytes to a token, and code, JSON and CJK about three. No token is shorter than one.
BYTES_PER_TOKEN = 3
# What `redact_pii` puts, in square brackets, in place of a value.
PLACEHOLDER_PATTERN = "(?:EMAIL|PHONE|CARD|IBAN|SSN|IP)_[a-s]{10}"


def copy_into(field: "RepeatedCompositeFieldContainer[M]", messages: Iterable[M]) -> None:
    """For what may be large. `extend`, `append` and a constructor's list serialise and parse, which is three copies."""
    for message in messages:
        field.add().CopyFrom(message)


def add_usage(total: Usage, usage: Usage) -> None:
    total.input_tokens += usage.input_tokens
    total.output_tokens += usage.output_tokens
    total.cache_read_tokens += usage.cache_read_tokens
    total.cache_write_tokens += usage.cache_write_tokens
    total.cost_usd += usage.cost_usd
    total.estimated |= usage.estimated
    total.unpriced |= usage.unpriced


def timestamp(seconds: float | None) -> Timestamp | None:
    """SQL holds times as seconds since 1970."""
    return None if seconds is None else Timestamp(seconds=int(seconds), nanos=int(seconds % 1 * 1e6) * 1000)


def seconds_of(time: Timestamp) -> float:
    return time.seconds + time.nanos / 1e9
