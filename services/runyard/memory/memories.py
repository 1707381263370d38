"""Long-term memories: saved facts, and the exchanges of runs that use memory."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, select

from runyard.kit.audit import audit
from runyard.kit.errors import AlreadyExists, InvalidArgument, NotFound
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id, new_id
from runyard.kit.messages import timestamp
from runyard.kit.payloads import Owner
from runyard.kit.sql import Database, Record, column_text, upsert
from runyard.kit.sql.paging import fetch_page
from runyard.memory.index import MemoryIndex, forget, live, owned_by
from runyard.memory.tables import memories
from runyard.memory.turns import answer_of, clip, text_of
from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import Message

DEFAULT_RESULTS = 5
EXCHANGE_SIDE_LENGTH = 2000

_m = memories.c
_INSERT = upsert(memories).on_conflict_do_nothing().returning(_m.id)


def _row(caller: Caller, memory_id: str, text: str, **columns: Any) -> dict[str, Any]:
    now = time.time()
    owner = {"tenant": caller.tenant, "user_id": caller.user}
    return {"id": memory_id, "text": column_text(text), "created_at": now, "due_at": now, **owner, **columns}


def exchange_id(owner: Owner, conversation_id: str, run_id: str) -> str:
    return derived_id("mem", *owner, conversation_id, run_id)


def exchange_row(caller: Caller, request: pb.AppendTurnRequest, turn: Sequence[Message]) -> dict[str, Any] | None:
    """The memory of a turn, if it ended with an answer."""
    if not (answer := answer_of(turn)):
        return None
    return _row(
        caller,
        exchange_id((caller.tenant, caller.user), request.conversation_id, request.turn.run_id),
        f"User: {clip(text_of(turn[0]), EXCHANGE_SIDE_LENGTH)}\nAssistant: {clip(answer, EXCHANGE_SIDE_LENGTH)}",
        kind=pb.MEMORY_KIND_EXCHANGE,
        conversation_id=request.conversation_id,
        redact_pii=request.redact_pii,
    )


def insert_memory(connection: Connection, row: dict[str, Any]) -> bool:
    """False if it is there already."""
    return bool(connection.execute(_INSERT, row).all())


def _memory(row: Record, score: float = 0) -> pb.Memory:
    return pb.Memory(
        id=row.id,
        kind=row.kind,
        text=row.text,
        conversation_id=row.conversation_id,
        create_time=timestamp(row.created_at),
        score=score,
    )


class Memories:
    _database: Database
    _index: MemoryIndex

    async def SaveMemory(self, request: pb.SaveMemoryRequest, caller: Caller) -> pb.Memory:
        if not request.text.strip():
            raise InvalidArgument("BAD_REQUEST", "text: a memory cannot be blank", fields={"text": "blank"})
        if caller.apart:  # A replay or a test goes on as the real run would, and leaves nothing behind.
            return pb.Memory(kind=pb.MEMORY_KIND_FACT, text=request.text)
        request_id = request.request_id
        memory_id = derived_id("mem", caller.tenant, caller.user, request_id) if request_id else new_id("mem")
        fact = _row(
            caller, memory_id, request.text, kind=pb.MEMORY_KIND_FACT, conversation_id="", redact_pii=request.redact_pii
        )

        def save(connection: Connection) -> Record:
            this = select(memories).where(_m.id == memory_id)
            if repeated := connection.execute(this).first():
                return repeated
            # A fact that is known already only gets today's date, so that its copies cannot fill a search.
            same = owned_by(caller.tenant, caller.user), _m.kind == fact["kind"], _m.text == fact["text"]
            renew = memories.update().where(*same).values(created_at=fact["created_at"])
            if known := connection.execute(renew.returning(memories)).all():
                audit(connection, caller, "memory.save", known[0].id)
                return known[0]
            if insert_memory(connection, fact):
                audit(connection, caller, "memory.save", memory_id)
            return connection.execute(this).one()

        saved = await self._database.transact(save)
        if saved.text != fact["text"]:
            raise AlreadyExists("REQUEST_ID_REUSED", f"request_id {request_id!r} was used for another memory")
        await self._index.settle_briefly([saved.id])
        return _memory(saved)

    async def SearchMemories(self, request: pb.SearchMemoriesRequest, caller: Caller) -> pb.SearchMemoriesResponse:
        user, limit = caller.reader.subject(request.user), request.limit or DEFAULT_RESULTS
        theirs = select(memories).where(owned_by(caller.tenant, user), live)
        if caller.apart:
            theirs = theirs.where(_m.created_at < caller.apart.moment)
        if not await self._database.fetch(theirs.limit(1)):
            return pb.SearchMemoriesResponse()  # No embedding model is loaded for nothing.
        # A long memory is several passages, so more are asked for than are wanted.
        scores = await self._index.search(caller.tenant, user, request, min(4 * limit, 200))
        rows = {row.id: row for row in await self._database.fetch(theirs.where(_m.id.in_(scores)))}
        newest = {row.text: row.id for row in sorted(rows.values(), key=lambda row: row.created_at)}
        found = [_memory(rows[each], score) for each, score in scores.items() if each in newest.values()]
        return pb.SearchMemoriesResponse(memories=found[:limit])

    async def ListMemories(self, request: pb.ListMemoriesRequest, caller: Caller) -> pb.ListMemoriesResponse:
        query = select(memories).where(owned_by(caller.tenant, caller.subject(request.user)), live)
        rows, token = await fetch_page(self._database, query, [_m.created_at, _m.id], request, descending=True)
        return pb.ListMemoriesResponse(memories=map(_memory, rows), next_page_token=token)

    async def DeleteMemory(self, request: pb.DeleteMemoryRequest, caller: Caller) -> pb.DeleteMemoryResponse:
        user = caller.subject(request.user)

        def delete(connection: Connection) -> None:
            if not forget(connection, owned_by(caller.tenant, user), _m.id == request.id):
                raise NotFound("MEMORY_NOT_FOUND", f"no memory {request.id!r}")
            audit(connection, caller, "memory.delete", request.id, user=user)

        await self._database.transact(delete)
        await self._index.settle_briefly([request.id])
        return pb.DeleteMemoryResponse()
