"""Takes in requests that may carry files a few at a time. HTTP/2 keeps the rest with their senders meanwhile."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from runyard.kit import wire
from runyard.kit.errors import InvalidArgument
from runyard.kit.settings.core import KIB, MIB
from runyard.kit.sharing import Gate, Share

HELD_BYTES, SPARE_BYTES = 32 * MIB, 16 * MIB
# gRPC tells a request's size only with its last byte. A slow sender is charged this guess only for a moment.
GUESSED_BYTES, GUESS_SECONDS = 8 * MIB, 1
SMALL_BYTES = 64 * KIB
# However short it is, each value takes about as long as this many bytes do, wherever the request goes.
MAX_VALUES, VALUE_BYTES = 100_000, 2 * KIB
REST_FACTOR, MAX_REST_SECONDS = 3, 2


def carries_files(message: Any, above: tuple[Descriptor, ...] = ()) -> bool:
    inner = {field.message_type for field in message.fields} - {None, message, *above}
    has_bytes = any(field.type == FieldDescriptor.TYPE_BYTES for field in message.fields)
    return has_bytes or any(carries_files(each, (*above, message)) for each in inner)


async def read_request(context: Any) -> bytes:
    if not isinstance(data := await context.read(), bytes):
        raise InvalidArgument("BAD_REQUEST", "the call brought no request")
    return data


def weight_of(kind: Descriptor, data: bytes) -> int:
    """What a request from outside will cost, in bytes. A small one is free."""
    if len(data) <= SMALL_BYTES:
        return 0
    try:
        values = sum(1 for _ in islice(wire.fields(data, kind), MAX_VALUES + 1))
    except LookupError:
        raise InvalidArgument("BAD_REQUEST", f"the request is not a valid {kind.name}") from None
    if values > MAX_VALUES:
        raise InvalidArgument("INPUT_TOO_LARGE", f"the request holds over {MAX_VALUES} values")
    return len(data) + values * VALUE_BYTES


class Arrivals:
    def __init__(self, kind: Descriptor) -> None:
        self._kind, self._gate = kind, Gate(HELD_BYTES, SPARE_BYTES)

    async def read(self, context: Any) -> tuple[bytes, AbstractContextManager[None]]:
        """The request, and a block to work on it in."""
        share = await self._gate.enter(GUESSED_BYTES)
        patience = asyncio.get_running_loop().call_later(GUESS_SECONDS, share.resize, 0)
        weight = 0
        try:
            weight = weight_of(self._kind, data := await read_request(context))
        finally:
            patience.cancel()
            share.resize(weight)
        return data, _then_resting(share) if weight else nullcontext()


@contextmanager
def _then_resting(share: Share) -> Iterator[None]:
    """Large requests that came end to end would leave the event loop and SQLite's writer no time for others."""
    loop = asyncio.get_running_loop()
    started = loop.time()
    try:
        yield
    finally:
        loop.call_later(min(REST_FACTOR * (loop.time() - started), MAX_REST_SECONDS), share.resize, 0)
