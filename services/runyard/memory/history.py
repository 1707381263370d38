"""What a run reads from its conversation and adds to it. Neither costs more as the conversation grows."""

import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, bindparam, case, func, select, union_all

from runyard.ext.citations import with_sources_named
from runyard.kit.attachments import attached_to, size_of
from runyard.kit.errors import NotFound
from runyard.kit.identity import Caller
from runyard.kit.messages import copy_into, seconds_of
from runyard.kit.payloads import Owner, Packed, keep, pack, release, unpack
from runyard.kit.sql import Database, Record, column_text, upsert
from runyard.memory import turns as shape
from runyard.memory.index import MemoryIndex
from runyard.memory.memories import exchange_row, insert_memory
from runyard.memory.stored import DELETED_AT, conversation_key, page_of_turns, recap_holder, turn_holder
from runyard.memory.tables import conversations, turns
from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, Write

# With a run's own input, attachments and tool results, these keep a model request under gRPC's 64 MiB.
TEXT_BYTES, ATTACHED_BYTES = 4 * 2**20, 20 * 2**20
TURNS = 1000
# Older writes are known from the summary alone, unless their outcome is unknown.
TURNS_OF_WRITES = 100

_c, _t = conversations.c, turns.c

_CONVERSATION = select(
    *_c["message_count", "attached_bytes", "summary_through", "summary", "recapped", "oldest_at"]
).where(_c.key == bindparam("key"))
_TURNS = page_of_turns(TEXT_BYTES).add_columns(
    func.coalesce(case((_t.attached_before >= bindparam("attached_from"), _t.with_attachments)), _t.body).label("body")
)
_wrote = select(_t.through, _t.writes).where(_t.conversation == bindparam("key"), _t.writes.is_not(None))
_latest = _wrote.where(~_t.unknown_outcome).order_by(_t.through.desc()).limit(bindparam("limit")).subquery()
_WRITES = union_all(_wrote.where(_t.unknown_outcome), select(_latest)).order_by("through")
_new = upsert(conversations)
_TOTALS = ("message_count", "text_bytes", "attached_bytes")
_GROW = _new.on_conflict_do_update(
    index_elements=[_c.key],
    set_={"updated_at": _new.excluded.updated_at, **{name: _c[name] + _new.excluded[name] for name in _TOTALS}},
).returning(*_c[_TOTALS], _c.oldest_at)
_ADD_TURN = upsert(turns).on_conflict_do_nothing().returning(DELETED_AT.scalar_subquery().label("deleted_at"))


class _Unwanted(Exception):
    """Undoes the transaction."""


class History:
    _database: Database
    _index: MemoryIndex

    async def LoadHistory(self, request: pb.LoadHistoryRequest, caller: Caller) -> pb.LoadHistoryResponse:
        with suppress(NotFound):  # A new recap, or a deletion, took a payload between two reads.
            return await self._load(request, caller)
        return await self._load(request, caller)

    async def _load(self, request: pb.LoadHistoryRequest, caller: Caller) -> pb.LoadHistoryResponse:
        key, owner = conversation_key(caller, request.conversation_id), (caller.tenant, caller.user)
        response = pb.LoadHistoryResponse()
        if not (conversation := await self._database.fetch_one(_CONVERSATION, {"key": key})):
            return response
        after = request.after.through or conversation.summary_through
        rows: Sequence[Record] = ()
        if request.window and not request.writes_only:
            page = {"key": key, "after": after, "limit": TURNS}
            rows = await self._database.fetch(
                _TURNS, page | {"attached_from": conversation.attached_bytes - ATTACHED_BYTES}
            )
            if not request.after.through:
                response.summary = conversation.summary
                [recap] = await unpack(self._database, owner, pb.Recap, [conversation.recapped or b""])
                copy_into(response.messages, recap.messages)
            for turn in await unpack(self._database, owner, pb.Turn, [row.body for row in rows]):
                copy_into(response.messages, shape.for_later_runs(turn))
            shape.limit_attachments(response.messages, ATTACHED_BYTES)
            response.position.through = rows[-1].through if rows else after
            response.position.since = request.after.since or conversation.oldest_at
            response.more = bool(rows) and rows[-1].through < conversation.message_count
        response.writes.extend(await self._writes(key, owner, bool(request.window), {row.through for row in rows}))
        return response

    async def _writes(self, key: str, owner: Owner, known_too: bool, loaded_turns: set[int]) -> list[Write]:
        rows = await self._database.fetch(_WRITES, {"key": key, "limit": TURNS_OF_WRITES if known_too else 0})
        writes = []
        for row, turn in zip(rows, await unpack(self._database, owner, pb.Turn, [r.writes for r in rows]), strict=True):
            for write in turn.writes:
                if row.through not in loaded_turns:
                    write.tool_call_id = ""
                if known_too or write.outcome_unknown:
                    writes.append(write)
        return writes

    async def AppendTurn(self, request: pb.AppendTurnRequest, caller: Caller) -> pb.AppendTurnResponse:
        record, now = request.turn, time.time()
        body = pb.Turn(sources=record.sources)
        copy_into(body.messages, shape.well_formed(record.messages))
        body.unfinished_work.extend(record.unfinished_work)
        if not body.messages:
            return pb.AppendTurnResponse()
        unknown_outcome = any(write.outcome_unknown for write in record.writes)
        written_bytes = sum(write.ByteSize() for write in record.writes)
        writes = pack(pb.Turn(writes=record.writes))
        recap = _recap_with_turn(request.recap, body) if request.HasField("recap") else None
        for content in ("messages", "sources", "writes", "unfinished_work"):
            record.ClearField(content)
        if not record.HasField("create_time"):
            record.create_time.GetCurrentTime()
        # An attachment that no model took may be why the run failed, and would fail every later run too.
        answered = any(message.speaker == SPEAKER_ASSISTANT for message in body.messages)
        attached = sum(map(size_of, attached_to(body.messages))) * answered
        whole = pack(body) if attached else None
        shape.drop_attached_data(body.messages)
        rest = pb.Turn(sources=body.sources, unfinished_work=body.unfinished_work)
        lean = pack(rest, (pb.Turn(messages=[message]) for message in body.messages))
        attached = min(attached, ATTACHED_BYTES)
        key, owner = conversation_key(caller, request.conversation_id), (caller.tenant, caller.user)
        conversation = {
            "key": key,
            "tenant": caller.tenant,
            "owner": caller.user,
            "id": request.conversation_id,
            "title": shape.title_of(body.messages),
            "created_at": now,
            "updated_at": now,
            "oldest_at": now,
            "message_count": len(body.messages),
            "text_bytes": lean.whole_bytes + written_bytes,
            "attached_bytes": attached,
        }
        exchange = exchange_row(caller, request, shape.for_later_runs(body)) if request.remember else None

        def append(connection: Connection) -> None:
            totals = connection.execute(_GROW, conversation).one()
            turn = {
                "conversation": key,
                "through": totals.message_count,
                "run_id": record.run_id,
                "text_through": totals.text_bytes,
                "attached_before": totals.attached_bytes - attached,
                "record": record.SerializeToString(),
                "body": lean.data,
                "with_attachments": whole and whole.data,
                "writes": writes.data or None,
                "unknown_outcome": unknown_outcome,
            }
            if not (added := connection.execute(_ADD_TURN, turn | {"key": key}).first()):
                raise _Unwanted
            # A run that began before a deletion must not bring the conversation back. Runs end in order, so only a
            # turn that would be the first can be such a run's.
            first = totals.message_count == len(body.messages) and request.HasField("run_create_time")
            if first and added.deleted_at and added.deleted_at >= seconds_of(request.run_create_time):
                raise _Unwanted
            for packed in filter(None, (lean, whole, writes)):
                keep(connection, owner, turn_holder(key, totals.message_count), packed)
            # A recap counts only if the run that made it had read all that came before.
            loaded = request.recap.position
            if recap and loaded.through == totals.message_count - len(body.messages):
                position = pb.Position(through=totals.message_count, since=loaded.since or totals.oldest_at)
                _save_recap(connection, owner, key, position, *recap)
            if exchange:
                insert_memory(connection, exchange)

        with suppress(_Unwanted):
            await self._database.transact(append)
            if exchange:
                self._index.settle_soon([exchange["id"]])
        return pb.AppendTurnResponse()

    async def SaveSummary(self, request: pb.SaveSummaryRequest, caller: Caller) -> pb.SaveSummaryResponse:
        key, owner, recap = (
            conversation_key(caller, request.conversation_id),
            (caller.tenant, caller.user),
            request.recap,
        )
        messages = pack(pb.Recap(messages=recap.messages))
        await self._database.transact(
            lambda connection: _save_recap(connection, owner, key, recap.position, recap.summary, messages)
        )
        return pb.SaveSummaryResponse()


def _recap_with_turn(recap: pb.Recap, turn: pb.Turn) -> tuple[str, Packed]:
    rest = pb.Turn(messages=shape.well_formed(recap.messages), sources=turn.sources)
    rest.unfinished_work.extend(turn.unfinished_work)
    return with_sources_named(recap.summary, turn.sources), pack(pb.Recap(messages=shape.for_later_runs(rest)))


def _save_recap(
    connection: Connection, owner: Owner, key: str, position: pb.Position, summary: str, messages: Packed
) -> None:
    through = position.through
    current = _c.key == key, _c.oldest_at == position.since, _c.summary_through <= through, _c.message_count >= through
    values = {"summary": column_text(summary), "recapped": messages.data, "summary_through": through}
    if connection.execute(conversations.update().where(*current).values(values).returning(_c.key)).all():
        release(connection, [recap_holder(key)])
        keep(connection, owner, recap_holder(key), messages)
