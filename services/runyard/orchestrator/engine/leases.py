"""Who owns a run. Its row names a replica and an epoch, and each replica has one lease, on the database's clock."""

import math
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Integer,
    Select,
    Update,
    and_,
    bindparam,
    case,
    exists,
    func,
    or_,
    select,
    tuple_,
    update,
)

from runyard.kit.sql import Database, Record, no_unnoticed_restore, now, upsert
from runyard.orchestrator.engine.fairness import Sender
from runyard.orchestrator.engine.tables import RUN_FORMAT, replicas, runs
from runyard.v1.run_pb2 import RUN_STATE_QUEUED, RUN_STATE_RUNNING, RUN_STATE_WAITING

EPOCH_LEAP = 10_000
FREED_AT_ONCE = 500

EARLIER = runs.alias("earlier")
UNFINISHED_BEFORE = select(EARLIER.c.id).where(
    EARLIER.c.tenant == runs.c.tenant,
    EARLIER.c.user_id == runs.c.user_id,
    EARLIER.c.conversation_id == runs.c.conversation_id,
    EARLIER.c.turn < runs.c.turn,
    EARLIER.c.ended_at.is_(None),
)
# A cancelled run need not wait for its turn in the conversation.
_HAS_ITS_TURN = or_(runs.c.cancelled_by.is_not(None), ~exists(UNFINISHED_BEFORE))
_DUE = (runs.c.due_at <= now()) & (runs.c.format <= RUN_FORMAT)
_THIS_RUN = runs.c.id == bindparam("run")


def _unlocked(chosen: Select[Any]) -> ColumnElement[bool]:
    """Passes over rows that others hold, so that one frozen replica delays no other run."""
    # Materialised, or PostgreSQL may run the subquery again and pass its limit.
    locked = chosen.with_for_update(skip_locked=True, key_share=True).cte("locked").prefix_with("MATERIALIZED")
    return runs.c.id.in_(select(locked.c.id))


def _claim(which: ColumnElement[bool]) -> Update:
    in_order = select(runs.c.id).order_by(runs.c.epoch.desc(), runs.c.due_at)
    chosen = in_order.where(which, _DUE, _HAS_ITS_TURN).limit(bindparam("most"))
    lease = {"owner": bindparam("me"), "epoch": runs.c.epoch + 1, "due_at": None}
    taken = update(runs).values(**lease, state=RUN_STATE_RUNNING, orphaned=runs.c.state == RUN_STATE_RUNNING)
    return taken.where(_unlocked(chosen), no_unnoticed_restore()).returning(runs)


_SENDER = runs.c[Sender._fields]
_OF_SENDER = and_(*(column == bindparam(f"of_{column.name}") for column in _SENDER))
_CLAIM_RUN, _CLAIM_FOR_SENDER = _claim(_THIS_RUN), _claim(_OF_SENDER & (runs.c.epoch >= bindparam("least_epoch")))
# Materialised, or the grouping would choose an index that also holds every sleeping run.
_DUE_RUNS = select(*_SENDER, *runs.c["epoch", "state", "due_at"], _HAS_ITS_TURN.label("has_turn")).where(_DUE)
_due = _DUE_RUNS.cte("due").prefix_with("MATERIALIZED").c
_LINE = _due[(*Sender._fields, "has_turn")]
_COUNT_DUE = select(
    *_LINE,
    func.count().label("runs"),
    func.count().filter(_due.epoch > 0).label("under_way"),
    func.count().filter(_due.state == RUN_STATE_RUNNING).label("orphans"),
    (now() - func.min(_due.due_at)).label("seconds"),
).group_by(*_LINE)
_LEASE = upsert(replicas).values(id=bindparam("me"), lease_end=now() + bindparam("lease", type_=Double()))
_PEER = replicas.alias("peer")
_FIRST_LAPSE = select(func.min(_PEER.c.lease_end) - now()).where(_PEER.c.id != bindparam("me")).scalar_subquery()
_RENEW = _LEASE.on_conflict_do_update(index_elements=["id"], set_={"lease_end": _LEASE.excluded.lease_end}).returning(
    _FIRST_LAPSE
)
_OWNED = select(*runs.c["id", "owner", "epoch", "signals"]).where(runs.c.owner.is_not(None))
_LIVING_PEERS = select(replicas.c.id).where(replicas.c.lease_end > now(), replicas.c.id != bindparam("me"))
_NOT_A_LIVING_PEERS = _OWNED.where(runs.c.owner.not_in(_LIVING_PEERS))
_AMONG_CLAIMS = tuple_(runs.c.id, runs.c.epoch).in_(bindparam("claims", expanding=True))
_STILL_OWNED = select(runs.c.id).where(_AMONG_CLAIMS, runs.c.owner.is_not(None))
# Its state stays RUNNING, which tells the next claim that it is a takeover.
_FREE = update(runs).where(_unlocked(_STILL_OWNED)).values(owner=None, due_at=now())
_FORGET_THE_DEAD = replicas.delete().where(replicas.c.lease_end <= now())
_STILL_OURS = _THIS_RUN & (runs.c.epoch == bindparam("held_epoch"))
_SIGNALS = select(runs.c.signals, runs.c.messages, runs.c.cancelled_by).where(_STILL_OURS, no_unnoticed_restore())
_RELEASE = update(runs).where(_STILL_OURS)
_CONCLUDE = _RELEASE.values(concluding=True).returning(runs.c.signals)
_RETIRE = _RELEASE.where(runs.c.ended_at.is_(None))
_CONVERSATION = ("tenant", "user_id", "conversation_id")
FIRST_UNFINISHED = (
    select(runs.c.id, runs.c.state, runs.c.turn)
    .where(*(column == bindparam(column.name) for column in runs.c[_CONVERSATION]), runs.c.ended_at.is_(None))
    .order_by(runs.c.turn)
    .limit(1)
)
# The wait for its turn in the conversation is no part of a run's time in the queue.
_READY_FROM_NOW = update(runs).where(_THIS_RUN, runs.c.epoch == 0).values(due_at=now())
_UNSIGNALLED = runs.c.signals == bindparam("seen")
_PARK = _RELEASE.values(
    owner=None,
    state=case((_UNSIGNALLED, bindparam("parked_as", type_=Integer())), else_=RUN_STATE_QUEUED),
    due_at=case((_UNSIGNALLED, now() + bindparam("seconds", type_=Double())), else_=now()),
).returning(runs.c.signals)
_HAND_OVER = _RELEASE.where(runs.c.state == RUN_STATE_RUNNING).values(
    owner=None, state=RUN_STATE_QUEUED, due_at=now(), epoch=runs.c.epoch + 1
)
# A run that is delayed is queued, and due later.
_PARKED = (runs.c.state == RUN_STATE_WAITING) | (runs.c.due_at > now())
_SIGNAL = (
    update(runs)
    .where(_THIS_RUN, runs.c.ended_at.is_(None))
    .values(
        signals=runs.c.signals + 1,
        state=case((_PARKED, RUN_STATE_QUEUED), else_=runs.c.state),
        due_at=case((_PARKED, now()), else_=runs.c.due_at),
    )
    .returning(runs.c.id)
)


class Leases:
    def __init__(self, database: Database, instance: str, seconds: float) -> None:
        self._database, self.instance, self.seconds = database, instance, seconds
        self.terms = {"me": instance}

    async def claim(self, run_id: str) -> Sequence[Record]:
        return await self._database.execute(_CLAIM_RUN, {**self.terms, "run": run_id, "most": 1})

    async def claim_for(self, sender: Sender, most: int, *, under_way: bool) -> Sequence[Record]:
        """Its runs that are under way come first, and are the only ones to be claimed if that is asked."""
        whose = {f"of_{name}": value for name, value in sender._asdict().items()}
        parameters = {**self.terms, **whose, "most": most, "least_epoch": int(under_way)}
        return await self._database.execute(_CLAIM_FOR_SENDER, parameters)

    async def count_due(self) -> Sequence[Record]:
        """For each sender, the runs that are ready, and in another row those that wait for their conversation."""
        return await self._database.fetch(_COUNT_DUE)

    async def renew(self) -> float:
        """Gives the seconds until the first of the other replicas' leases ends."""
        [(seconds,)] = await self._database.execute_first(_RENEW, {**self.terms, "lease": self.seconds})
        return math.inf if seconds is None else float(seconds)

    async def ours_and_abandoned(self, *, alone: bool) -> Sequence[Record]:
        """The runs that name this replica or a dead one. Beside a lone process, every other is dead."""
        return await self._database.fetch(_OWNED if alone else _NOT_A_LIVING_PEERS, self.terms)

    async def free(self, claims: Sequence[tuple[str, int]]) -> None:
        """Makes runs ready for a takeover, unless their epoch has moved on."""
        for start in range(0, len(claims), FREED_AT_ONCE):
            await self._database.execute(_FREE, {"claims": claims[start : start + FREED_AT_ONCE]})

    async def forget_the_dead(self) -> None:
        await self._database.execute(_FORGET_THE_DEAD)

    async def signals_of(self, run: Record) -> Record | None:
        """Nothing, if the run is no longer ours."""
        return await self._database.fetch_one(_SIGNALS, claim_on(run))

    async def hand_over(self, run: Record) -> None:
        await self._database.execute(_HAND_OVER, claim_on(run))


def claim_on(run: Record) -> dict[str, Any]:
    return {"run": run.id, "held_epoch": run.epoch}


def conversation_of(run: Record) -> dict[str, str]:
    return {name: getattr(run, name) for name in _CONVERSATION}


def next_in_conversation(connection: Connection, run: Record) -> str | None:
    first = connection.execute(FIRST_UNFINISHED, conversation_of(run)).first()
    if first and first.turn > run.turn:
        connection.execute(_READY_FROM_NOW, {"run": first.id})
    return first.id if first else None


def park(
    connection: Connection,
    run: Record,
    signals_seen: int,
    expiry: float | None,
    state: int = RUN_STATE_WAITING,
    **columns: Any,
) -> bool:
    """Gives up the lease. If a signal came that the owner has not seen, the run is ready again, and this is true."""
    # A deadline is on the replicas' clock and `due_at` on the database's, so only the time that is left carries over.
    seconds = None if expiry is None else expiry - time.time()
    parameters = {**claim_on(run), "parked_as": state, "seen": signals_seen, "seconds": seconds, **columns}
    return connection.scalar(_PARK, parameters) not in (None, signals_seen)


def conclude(connection: Connection, run: Record) -> int | None:
    """Stops the run from taking messages, and gives its count of signals."""
    signals: int | None = connection.scalar(_CONCLUDE, claim_on(run))
    return signals


def retire(connection: Connection, run: Record, **columns: Any) -> bool:
    """False if an earlier try at this commit, whose reply was lost, has already ended the run."""
    return bool(connection.execute(_RETIRE, {**claim_on(run), "owner": None, "due_at": None, **columns}).rowcount)


def signal(connection: Connection, run_id: str, **columns: Any) -> bool:
    """Tells a run that it has an answer, a message or a cancellation to read. False if it has finished."""
    return connection.scalar(_SIGNAL, {"run": run_id, **columns}) is not None


def mark_restored(connection: Connection) -> None:
    """For a database that may have lost commits: its unfinished runs ask a person before each write.

    An owner that is still alive knows of a longer log and a higher epoch than are stored, so the epoch leaps past it.
    """
    connection.execute(
        update(runs).where(runs.c.ended_at.is_(None)).values(restored_at=now(), epoch=runs.c.epoch + EPOCH_LEAP)
    )
