"""Takes in requests that may carry files a few at a time. HTTP/2 keeps the rest with their senders meanwhile."""

import asyncio
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from runyard.kit.errors import InvalidArgument
from runyard.kit.settings.core import KIB, MIB
from runyard.kit.sharing import Gate, Share

HELD_BYTES, SPARE_BYTES = 32 * MIB, 16 * MIB
# gRPC tells a request's size only with its last byte. A slow sender is charged this guess only for a moment.
GUESSED_BYTES, GUESS_SECONDS = 8 * MIB, 1
SMALL_BYTES = 64 * KIB


def carries_files(message: Any, above: tuple[Descriptor, ...] = ()) -> bool:
    inner = {field.message_type for field in message.fields} - {None, message, *above}
    has_bytes = any(field.type == FieldDescriptor.TYPE_BYTES for field in message.fields)
    return has_bytes or any(carries_files(each, (*above, message)) for each in inner)


async def read_request(context: Any) -> bytes:
    if not isinstance(data := await context.read(), bytes):
        raise InvalidArgument("BAD_REQUEST", "the call brought no request")
    return data


class Arrivals:
    def __init__(self) -> None:
        self._gate = Gate(HELD_BYTES, SPARE_BYTES)

    async def read(self, context: Any) -> tuple[bytes, Share]:
        """The request, and the share to hold for as long as it is in memory."""
        share = await self._gate.enter(GUESSED_BYTES)
        patience = asyncio.get_running_loop().call_later(GUESS_SECONDS, share.resize, 0)
        size = 0
        try:
            size = len(data := await read_request(context))
        finally:
            patience.cancel()
            share.resize(size if size > SMALL_BYTES else 0)
        return data, share
