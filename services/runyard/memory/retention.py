"""Deletes turns that are older than `retention_days`, and all that was made from them."""

import time
from collections.abc import Sequence
from functools import partial

from sqlalchemy import Connection, select

from runyard.kit.errors import NotFound
from runyard.kit.messages import seconds_of
from runyard.kit.payloads import release, unpack
from runyard.kit.sql import Database, Record
from runyard.memory.index import MemoryIndex, forget
from runyard.memory.memories import exchange_id
from runyard.memory.stored import delete_conversations, recap_holder, turn_holder
from runyard.memory.tables import conversations, memories, turns
from runyard.memory.turns import title_of
from runyard.v1.memory_pb2 import Turn

BATCH = 200

_c, _t = conversations.c, turns.c


async def prune(database: Database, index: MemoryIndex, days: float) -> None:
    cutoff = time.time() - days * 86400
    old = select(*_c["key", "tenant", "owner", "id", "pruned_through"]).where(_c.oldest_at < cutoff).limit(BATCH)
    while rows := await database.fetch(old):
        for conversation in rows:
            await index.settle_briefly(await _prune_some(database, conversation, cutoff))


def _added_at(turn: Record) -> float:
    return seconds_of(Turn.FromString(turn.record).create_time)


async def _prune_some(database: Database, conversation: Record, cutoff: float) -> Sequence[str]:
    """Takes a batch of its oldest turns, and gives the ids of the memories that went with them."""
    left = select(*_t["through", "run_id", "record"]).where(
        _t.conversation == conversation.key, _t.through > conversation.pruned_through
    )
    rows = await database.fetch(left.order_by(_t.through).limit(BATCH + 1))
    count = next((number for number, row in enumerate(rows) if number == BATCH or _added_at(row) >= cutoff), len(rows))
    expired, oldest = rows[:count], rows[count] if count < len(rows) else None
    titles = await _titles(database, conversation, rows[0], oldest) if oldest else ()
    return await database.transact(partial(_take, conversation, expired, oldest, titles))


async def _titles(database: Database, conversation: Record, *rows: Record) -> Sequence[str]:
    chosen = select(_t.body).where(_t.conversation == conversation.key, _t.through.in_(row.through for row in rows))
    bodies = [row.body for row in await database.fetch(chosen.order_by(_t.through))]
    try:
        found = await unpack(database, (conversation.tenant, conversation.owner), Turn, bodies)
    except NotFound:  # Another replica came first.
        return ()
    return [title_of(turn.messages) for turn in found if turn.messages]


def _take(
    conversation: Record,
    expired: Sequence[Record],
    oldest: Record | None,
    titles: Sequence[str],
    connection: Connection,
) -> Sequence[str]:
    key, through = conversation.key, expired[-1].through if expired else conversation.pruned_through
    this = (_c.key == key) & (_c.pruned_through == conversation.pruned_through)
    now = connection.execute(select(*_c["title", "message_count"]).where(this).with_for_update()).first()
    if now is None:
        return ()
    if oldest is None and (not expired or now.message_count == through):
        delete_conversations(connection, this)
    else:
        values: dict[str, object] = {"pruned_through": through, "oldest_at": _added_at(oldest or expired[-1])}
        if expired:
            # What the summary knows of these turns cannot be taken out of it. The next run summarises the rest anew.
            values |= {"summary": "", "recapped": None, "summary_through": through}
            release(connection, [recap_holder(key), *(turn_holder(key, t.through) for t in expired)])
            emptied = turns.update().where(_t.conversation == key, _t.through.between(expired[0].through, through))
            connection.execute(emptied.values(body=b"", with_attachments=None, writes=None))
        if titles and now.title == titles[0]:
            values["title"] = titles[-1]
        connection.execute(conversations.update().where(this).values(values))
    owner = conversation.tenant, conversation.owner
    return forget(connection, memories.c.id.in_(exchange_id(owner, conversation.id, turn.run_id) for turn in expired))
