"""Keeps the retrieval service's index of memories in step with their rows, which are the truth.

A change sets its row's `due_at` in its own transaction. Settling tells the index and then clears it, so whatever a
crash or an outage interrupts is done again.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import ColumnElement, Connection, func, select

from runyard.kit.errors import InvalidArgument, NotFound, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.node import Lifecycle
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record
from runyard.memory.tables import memories
from runyard.v1 import retrieval_pb2
from runyard.v1.access_pb2 import ROLE_MEMBER
from runyard.v1.memory_pb2 import SearchMemoriesRequest

log = logging.getLogger(__name__)

COLLECTION, SUFFIX = "@memories", ".txt"
RETRY_SECONDS = 60
SWEEP_SECONDS = 10
# How long a save or a delete waits for the index. Its answer never depends on it.
WAIT_SECONDS = 5
BATCH = 100

_m = memories.c
live = _m.text != ""


def owned_by(tenant: str, user: str) -> ColumnElement[bool]:
    return (_m.tenant == tenant) & (_m.user_id == user)


def forget(connection: Connection, *where: ColumnElement[bool]) -> Sequence[str]:
    """Deletes memories, and gives their ids to settle."""
    due = func.coalesce(_m.due_at, time.time())
    return connection.scalars(
        memories.update().where(live, *where).values(text="", conversation_id="", due_at=due).returning(_m.id)
    ).all()


def _owner(tenant: str, user: str) -> Caller:
    return Caller(tenant, user, ROLE_MEMBER, user)


class MemoryIndex:
    def __init__(self, database: Database, peers: Peers, lifecycle: Lifecycle) -> None:
        self._database, self._peers, self._lifecycle = database, peers, lifecycle

    async def search(self, tenant: str, user: str, request: SearchMemoriesRequest, limit: int) -> dict[str, float]:
        """Scores by memory id, best first. It may name deleted memories."""
        unsettled = select(_m.id).where(_m.due_at.is_not(None), owned_by(tenant, user), live)
        for row in await self._database.fetch(unsettled.order_by(_m.due_at).limit(BATCH)):
            with suppress(InvalidArgument):  # One text that is refused must not hide the rest.
                await self._settle(row.id)
        search = retrieval_pb2.SearchRequest(
            collection=COLLECTION,
            query=request.query,
            context=request.context,
            limit=limit,
            redact_pii=request.redact_pii,
        )
        scores: dict[str, float] = {}
        with suppress(NotFound):
            for hit in (await self._peers.call(_owner(tenant, user), self._peers.retrieval.Search, search)).hits:
                scores.setdefault(hit.document.removesuffix(SUFFIX), hit.score)
        return scores

    def settle_soon(self, ids: Sequence[str]) -> asyncio.Task[None]:
        return self._lifecycle.spawn(self._try_each(ids))

    async def settle_briefly(self, ids: Sequence[str]) -> None:
        await asyncio.wait([self.settle_soon(ids)], timeout=WAIT_SECONDS)

    async def sweep(self) -> None:
        due = select(_m.id).where(_m.due_at <= time.time()).order_by(_m.due_at).limit(BATCH)
        await self._try_each([row.id for row in await self._database.fetch(due)])

    async def _try_each(self, ids: Sequence[str]) -> None:
        for memory_id in ids:
            try:
                await self._settle(memory_id)
            except RunyardError as error:
                log.warning("a memory will be indexed later: %s", error.message, extra={"memory": memory_id})

    async def _settle(self, memory_id: str) -> None:
        this, now = _m.id == memory_id, time.time()
        claim = memories.update().where(this, live, _m.due_at.is_not(None)).values(due_at=now + RETRY_SECONDS)
        for row in await self._database.execute(claim.returning(memories)):
            await self._add(row)
            await self._database.execute(memories.update().where(this, live).values(due_at=None))
        for row in await self._database.fetch(select(memories).where(this, ~live)):
            await self._remove(row)
            # If it is not yet due, an attempt to add it may still land, so the sweep removes it once more.
            await self._database.execute(memories.delete().where(this, _m.due_at <= now))

    async def _add(self, row: Record) -> None:
        header = retrieval_pb2.DocumentHeader(collection=COLLECTION, name=row.id + SUFFIX, redact_pii=row.redact_pii)
        request = retrieval_pb2.IngestDocumentRequest(header=header, data=row.text.encode())
        await self._peers.call(_owner(row.tenant, row.user_id), self._peers.retrieval.IngestDocument, request)

    async def _remove(self, row: Record) -> None:
        request = retrieval_pb2.DeleteDocumentRequest(collection=COLLECTION, name=row.id + SUFFIX)
        with suppress(NotFound):
            await self._peers.call(_owner(row.tenant, row.user_id), self._peers.retrieval.DeleteDocument, request)
