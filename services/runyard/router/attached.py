"""Loads the attachments of calls to models, only so many bytes at a time."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runyard.kit import attachments
from runyard.kit.errors import InvalidArgument
from runyard.kit.identity import Caller
from runyard.kit.settings.core import KIB
from runyard.kit.sharing import Gate
from runyard.kit.sql import Database
from runyard.v1.router_pb2 import GenerateRequest

# A call with less takes no more memory than a long conversation does.
SMALL_BYTES = 256 * KIB


class Attached:
    def __init__(self, database: Database, most_bytes: int) -> None:
        self._database, self._gate = database, Gate(most_bytes, spare=most_bytes // 2)

    @asynccontextmanager
    async def loaded(self, request: GenerateRequest, caller: Caller) -> AsyncIterator[None]:
        stored = [each for each in attachments.attached_to(request.messages) if each.HasField("stored")]
        if stored and not caller.mesh:
            raise InvalidArgument("BAD_ATTACHMENT", "an attachment must have data; `stored` is Runyard's own")
        size = sum(each.stored.size for each in stored)
        with await self._gate.enter(size if size > SMALL_BYTES else 0):
            await attachments.load(self._database, (caller.tenant, caller.user), stored)
            yield
