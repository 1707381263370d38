"""What a run reads from its conversation and adds to it. Neither costs more as the conversation grows."""

import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, bindparam, case, func, select

from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.sql import Record, column_text, upsert
from runyard.memory import turns as shape
from runyard.memory.base import Base
from runyard.memory.memories import exchange_row, insert_memory
from runyard.memory.tables import conversations, turns
from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Message

# With a run's own input, attachments and tool results, these keep a model request under gRPC's 64 MiB.
WINDOW_TEXT_BYTES = 4 * 2**20
WINDOW_ATTACHED_BYTES = 20 * 2**20
# A page of turns fits the 4 MiB that gRPC clients accept by default, unless one turn alone is large.
PAGE_BYTES = 2**20
SUMMARISE_AFTER_MESSAGES = 10
TRANSCRIPT_TURNS, TRANSCRIPT_LENGTH = 50, 12_000
SUMMARY_LENGTH = 8000

_c, _t = conversations.c, turns.c

_WINDOW = (
    select(
        _t.through,
        (_c.text_bytes - _t.text_through).label("later_bytes"),
        _c.summary_through,
        case((_t.through == _c.message_count, _c.summary)).label("summary"),
        func.coalesce(
            case((_c.attached_bytes - _t.attached_before <= WINDOW_ATTACHED_BYTES, _t.with_attachments)), _t.messages
        ).label("messages"),
    )
    .join_from(conversations, turns)
    .where(
        _c.key == bindparam("key"),
        _t.through > _c.message_count - bindparam("window"),
        _t.text_through > _c.text_bytes - WINDOW_TEXT_BYTES,
    )
    .order_by(_t.through.desc())
)
_following = select().where(_t.conversation == bindparam("key"), _t.through > bindparam("after")).order_by(_t.through)
TURNS_AFTER = (
    _following.add_columns(_t.through, _t.record, _t.messages)
    .where(
        _t.text_through
        <= _following.add_columns(_t.text_through + PAGE_BYTES).limit(1).correlate(None).scalar_subquery()
    )
    .limit(bindparam("limit"))
)
_new = upsert(conversations)
_TOTALS = ("message_count", "text_bytes", "attached_bytes")
_GROW = _new.on_conflict_do_update(
    index_elements=[_c.key],
    set_={"updated_at": _new.excluded.updated_at, **{name: _c[name] + _new.excluded[name] for name in _TOTALS}},
).returning(*_c[_TOTALS])
_ADD_TURN = upsert(turns).on_conflict_do_nothing().returning(_t.through)


def conversation_key(caller: Caller, conversation_id: str, user: str = "") -> str:
    return derived_id("conv", caller.tenant, caller.subject(user), conversation_id)


def _messages(row: Record) -> Sequence[Message]:
    return shape.for_later_runs(pb.Turn.FromString(row.messages))


class _AlreadyAppended(Exception):
    """Undoes the transaction."""


class History(Base):
    async def LoadHistory(self, request: pb.LoadHistoryRequest, caller: Caller) -> pb.LoadHistoryResponse:
        key = conversation_key(caller, request.conversation_id)
        rows = await self._database.fetch(_WINDOW, {"key": key, "window": request.window}) if request.window else ()
        if not rows:
            return pb.LoadHistoryResponse()
        window: list[Message] = []
        left_through = rows[0].through
        for row in rows:
            turn = kept = _messages(row)
            if row is rows[-1]:  # Only the oldest can straddle the window's edge.
                kept = shape.fitted(turn, request.window - len(window), WINDOW_TEXT_BYTES - row.later_bytes)
            if kept and kept[0].speaker == SPEAKER_USER:
                window[:0] = kept
                left_through = row.through - len(turn)
        shape.name_missing_attachments(window)
        response = pb.LoadHistoryResponse(messages=window, summary=rows[0].summary)
        if left_through - rows[0].summary_through >= SUMMARISE_AFTER_MESSAGES:
            await self._add_transcript(response, key, rows[0].summary_through, left_through)
        return response

    async def _add_transcript(self, response: pb.LoadHistoryResponse, key: str, after: int, through: int) -> None:
        for row in await self._database.fetch(TURNS_AFTER, {"key": key, "after": after, "limit": TRANSCRIPT_TURNS}):
            transcript = f"{response.unsummarised}\n{shape.transcript_of(_messages(row))}".lstrip()
            if row.through > through or len(transcript) > TRANSCRIPT_LENGTH:
                break
            response.unsummarised, response.unsummarised_through = transcript, row.through

    async def AppendTurn(self, request: pb.AppendTurnRequest, caller: Caller) -> pb.AppendTurnResponse:
        record, now = request.turn, time.time()
        body = pb.Turn(messages=shape.well_formed(record.messages), sources=record.sources)
        if not body.messages:
            return pb.AppendTurnResponse()
        record.ClearField("messages")
        record.ClearField("sources")
        if not record.HasField("create_time"):
            record.create_time.GetCurrentTime()
        whole = body.SerializeToString()
        shape.drop_attached_data(body.messages)
        lean = body.SerializeToString()
        # An attachment that no model took may be why the run failed, and would fail every later run too.
        answered = any(message.speaker == SPEAKER_ASSISTANT for message in body.messages)
        attached = min(len(whole) - len(lean), WINDOW_ATTACHED_BYTES) if answered else 0
        key = conversation_key(caller, request.conversation_id)
        conversation = {
            "key": key,
            "tenant": caller.tenant,
            "user_id": caller.user,
            "id": request.conversation_id,
            "title": shape.title_of(body.messages),
            "created_at": now,
            "updated_at": now,
            "message_count": len(body.messages),
            "text_bytes": len(lean),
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
                "messages": lean,
                "with_attachments": whole if attached else None,
            }
            if not connection.execute(_ADD_TURN, turn).all():
                raise _AlreadyAppended
            if exchange:
                insert_memory(connection, exchange)

        with suppress(_AlreadyAppended):
            await self._database.transact(append)
            if exchange:
                self._index.settle_soon([exchange["id"]])
        return pb.AppendTurnResponse()

    async def SaveSummary(self, request: pb.SaveSummaryRequest, caller: Caller) -> pb.SaveSummaryResponse:
        await self._database.execute(
            conversations.update()
            .where(
                _c.key == conversation_key(caller, request.conversation_id),
                _c.summary_through < request.through,
                _c.message_count >= request.through,
            )
            .values(summary=column_text(shape.clip(request.summary, SUMMARY_LENGTH)), summary_through=request.through)
        )
        return pb.SaveSummaryResponse()
