"""How conversations lie in their tables: their keys, their pages, and who holds their payloads."""

import time

from sqlalchemy import ColumnElement, Connection, Select, bindparam, select

from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.payloads import release
from runyard.kit.sql import upsert
from runyard.memory.tables import conversations, deleted_conversations, turns

_t = turns.c
DELETED_AT = select(deleted_conversations.c.deleted_at).where(deleted_conversations.c.key == bindparam("key"))


def conversation_key(caller: Caller, conversation_id: str, user: str = "") -> str:
    return derived_id("conv", caller.tenant, caller.subject(user), conversation_id)


def turn_holder(key: str, through: int) -> str:
    return f"turn:{key}:{through}"


def recap_holder(key: str) -> str:
    return f"recap:{key}"


def page_of_turns(most_bytes: int) -> Select[int]:
    """Up to `limit` turns of conversation `key`, from `after`: the first, and those that end within `most_bytes`."""
    following = select().where(_t.conversation == bindparam("key"), _t.through > bindparam("after"))
    following = following.order_by(_t.through)
    last = following.add_columns(_t.text_through + most_bytes).limit(1).correlate(None).scalar_subquery()
    return following.add_columns(_t.through).where(_t.text_through <= last).limit(bindparam("limit"))


def note_deletion(connection: Connection, key: str) -> None:
    """Notes when a conversation was deleted, so that a run from before then does not bring it back.

    It first inserts the conversation's row if there is none, for the caller to delete. A first turn that is being
    stored at the same moment needs that row too, so it comes wholly before the deletion or wholly after.
    """
    blank = {column.name: column.type.python_type() for column in conversations.c if not column.nullable}
    connection.execute(upsert(conversations).values(blank | {"key": key}).on_conflict_do_nothing())
    moment = {"deleted_at": time.time()}
    statement = upsert(deleted_conversations).values(key=key, **moment)
    connection.execute(statement.on_conflict_do_update(index_elements=["key"], set_=moment))


def delete_conversations(connection: Connection, *which: ColumnElement[bool]) -> None:
    """With their turns and payloads."""
    chosen = select(conversations.c.key).where(*which).order_by(conversations.c.key)
    # The lock keeps a turn from being added between the two deletions.
    keys = connection.scalars(chosen.with_for_update()).all()
    holders: list[str] = []
    for key in keys:
        positions = connection.scalars(turns.delete().where(_t.conversation == key).returning(_t.through))
        holders += [recap_holder(key), *(turn_holder(key, through) for through in positions)]
        connection.execute(conversations.delete().where(conversations.c.key == key))
    release(connection, holders)
