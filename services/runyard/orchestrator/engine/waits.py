"""Waits as rows. Any replica may close one, and the first to do so wins; the run's owner then puts that in the log.

Whoever changes a run's waits or messages holds the lock on the run's row, so those changes come one at a time.
"""

import time
from collections.abc import Sequence
from typing import Protocol

from google.protobuf.message import Message
from sqlalchemy import ColumnElement, Connection, select, update

from runyard.ext.loop import NEW_MESSAGE
from runyard.kit import payloads
from runyard.kit.audit import audit
from runyard.kit.identity import runyard_in
from runyard.kit.messages import seconds_of, timestamp
from runyard.kit.sql import Database, Record, upsert
from runyard.orchestrator.engine.tables import run_messages, runs, waits
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WaitKind

OPEN = waits.c.ending.is_(None)
NOTES = {
    pb.WAIT_END_EXPIRED: "It expired before anyone answered.",
    pb.WAIT_END_STEERED: f"It was closed, because {NEW_MESSAGE}.",
    pb.WAIT_END_ABANDONED: "Another branch of the run failed before anyone answered.",
    pb.WAIT_END_RUN_ENDED: "The run ended before anyone answered.",
}


class WaitRules(Protocol):
    """All that the engine asks of a kind of wait."""

    # An answer that comes first is kept among the run's messages, under the wait's kind and name.
    takes_early_answers: bool

    def event(self, wait: pb.Wait) -> pb.RunEvent:
        """What watchers are shown as it opens or closes."""

    def gives_way(self, wait: pb.Wait) -> bool:
        """Whether a message to the run, or the failure of a branch beside it, closes it."""

    def ending(self, wait: pb.Wait) -> pb.RunEnding | None:
        """Given if the way in which it closed ends the run."""


def owner_of(row: Record) -> payloads.Owner:
    return row.tenant, row.user_id


def action(kind: WaitKind.ValueType, verb: str) -> str:
    """Its name in the audit log, such as `approval.expire`."""
    return f"{WaitKind.Name(kind).removeprefix('WAIT_KIND_').lower()}.{verb}"


def deadline_of(wait: pb.Wait) -> float | None:
    return seconds_of(wait.expire_time) if wait.HasField("expire_time") else None


def lock_run(connection: Connection, run_id: str) -> Record | None:
    return connection.execute(select(runs).where(runs.c.id == run_id).with_for_update(key_share=True)).first()


def stored(connection: Connection, run: Record, message: Message) -> bytes:
    """What goes in a row of the run's. Its payloads are kept as long as the run is."""
    packed = payloads.pack(message)
    payloads.keep(connection, owner_of(run), run.id, packed)
    return packed.data


def insert(connection: Connection, run: Record, wait: pb.Wait, started_by: str, premise: str | None) -> bool:
    """False if an earlier try at this commit has already made the row."""
    values = {"id": wait.id, "run_id": run.id, "tenant": run.tenant, "user_id": run.user_id, "started_by": started_by}
    values |= {"kind": wait.kind, "name": wait.name, "expires_at": deadline_of(wait), "premise": premise}
    values["opened"] = stored(connection, run, wait)
    return connection.scalar(upsert(waits).on_conflict_do_nothing().returning(waits.c.id), values) is not None


def close(
    connection: Connection,
    which: ColumnElement[bool],
    end: pb.WaitEnd.ValueType,
    answer: bytes,
    request_id: str | None = None,
) -> Sequence[Record]:
    """Closes those that are still open, and gives their rows. `answer` holds the fields that this adds to each."""
    closing = {"ending": end, "answer": answer, "ended_at": time.time(), "request_id": request_id, "premise": None}
    return connection.execute(update(waits).where(which, OPEN).values(closing).returning(waits)).all()


def drop(connection: Connection, ids: Sequence[str], end: pb.WaitEnd.ValueType, note: str = "") -> None:
    """Closes waits that nobody has answered."""
    for row in close(connection, waits.c.id.in_(ids), end, pb.Wait(note=note or NOTES[end]).SerializeToString()):
        verb = "expire" if end == pb.WAIT_END_EXPIRED else "close"
        audit(connection, runyard_in(row.tenant), action(row.kind, verb), row.id, run=row.run_id)


def take_early_answer(connection: Connection, wait: pb.Wait) -> bool:
    kept = run_messages.c
    early = select(kept.id, kept.data).where(kept.run_id == wait.run_id, kept.answers == wait.kind, ~kept.taken)
    if row := connection.execute(early.where(kept.name == wait.name).order_by(kept.number).limit(1)).first():
        mark_taken(connection, [row.id])
        close(connection, waits.c.id == wait.id, pb.WAIT_END_ANSWERED, row.data)
    return row is not None


def mark_taken(connection: Connection, message_ids: Sequence[str]) -> None:
    connection.execute(update(run_messages).where(run_messages.c.id.in_(message_ids)).values(taken=True))


async def read(database: Database, rows: Sequence[Record]) -> list[pb.Wait]:
    found = []
    for row in rows:
        wait, answer = await payloads.unpack(database, owner_of(row), pb.Wait, [row.opened, row.answer or b""])
        wait.MergeFrom(answer)
        wait.MergeFrom(pb.Wait(end=row.ending, end_time=timestamp(row.ended_at)))
        found.append(wait)
    return found


async def read_closed(database: Database, ids: Sequence[str]) -> list[pb.Wait]:
    query = select(waits).where(waits.c.id.in_(ids), ~OPEN).order_by(waits.c.ended_at)
    return await read(database, await database.fetch(query))


async def read_steering(database: Database, run: Record) -> list[pb.RunSteered]:
    """The messages that no model has been given, oldest first."""
    kept = run_messages.c
    query = select(kept.data).where(kept.run_id == run.id, kept.answers.is_(None), ~kept.taken).order_by(kept.number)
    rows = await database.fetch(query)
    return await payloads.unpack(database, owner_of(run), pb.RunSteered, [row.data for row in rows])
