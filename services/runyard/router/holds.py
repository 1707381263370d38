"""Records what each attempt spends, so that even one whose router dies is charged."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import Connection, bindparam, case, select

from runyard.kit.errors import Outage
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.node import Lifecycle
from runyard.kit.retry import patiently
from runyard.kit.sql import Database, Record, now, upsert
from runyard.router.tables import quota_holds, usage_totals
from runyard.router.usage import ADD_USAGE, AMOUNTS, today, usage_row
from runyard.v1.access_pb2 import ROLE_MEMBER, ROLE_REVIEWER, ROLE_SERVICE
from runyard.v1.message_pb2 import Usage

# Before an agent's name in usage: these calls count towards no user's quota.
UNMETERED = "@"
DAY_SECONDS = 86400
# With no quota to keep, a hold is written only for an attempt that has lasted this long, together with others.
WRITE_AFTER_SECONDS = 0.25

_holds = quota_holds.c
EXPIRED = _holds.expires_at < now()
_insert = upsert(quota_holds).values(expires_at=now() + bindparam("seconds"))
# A hold that was charged keeps its amounts, so that the same can be taken back.
WRITE = _insert.on_conflict_do_update(
    index_elements=[_holds.id],
    set_={"expires_at": _insert.excluded.expires_at}
    | {
        name: case((_holds.charged, _holds[name]), else_=_insert.excluded[name])
        for name in ("output_tokens", "output_usd")
    },
)
RELEASE = quota_holds.delete().where(_holds.id == bindparam("id")).returning(quota_holds)
LOST = select(_holds.id).where(EXPIRED, ~_holds.charged)


@dataclass(eq=False)
class Hold:
    """An attempt in flight."""

    caller: Caller
    agent: str
    model: str
    # 1 unless an earlier attempt of this call was counted.
    calls: int
    # Estimates of its input, and of its output so far. They are charged if nobody settles the hold.
    spent: Callable[[], tuple[Usage, Usage]]
    id: str = field(default_factory=lambda: new_id("hold"))
    # The money that is kept for it under a quota.
    cost_usd: float = 0
    # The quota that gave less money than was asked for, if one did.
    limited_by: str = ""
    # Its row is in the database. None if a write failed, and so may have happened or not.
    written: bool | None = False

    def __post_init__(self) -> None:
        self.agent = UNMETERED * is_unmetered(self.caller) + self.agent.lstrip(UNMETERED)


class Holds:
    def __init__(self, database: Database, lifecycle: Lifecycle, lease_seconds: float) -> None:
        self._database, self._lifecycle = database, lifecycle
        self._seconds = 2 * lease_seconds
        # When each is next to be written.
        self._due: dict[Hold, float] = {}
        self._writing: dict[Hold, asyncio.Event] = {}

    async def start(self, *, alone: bool) -> None:
        if alone and await self._database.fetch_one(select(_holds.id).where(_holds.expires_at > 0)):
            await self._database.execute(quota_holds.update().values(expires_at=0))
            await self._charge_lost()
        self._lifecycle.every(min(WRITE_AFTER_SECONDS, self._seconds / 6), self._write_due)
        self._lifecycle.every(self._seconds / 3, self._charge_lost)
        self._lifecycle.every(DAY_SECONDS, self._prune)

    def row(self, hold: Hold) -> dict[str, Any]:
        """The parameters of WRITE."""
        read, written = hold.spent()
        row = {name: getattr(hold, name) for name in ("id", "agent", "model", "calls", "cost_usd")}
        row |= {"input_tokens": read.input_tokens, "input_usd": read.cost_usd, "unpriced": read.unpriced}
        row |= {"output_tokens": written.output_tokens, "output_usd": written.cost_usd}
        return row | scope_of(hold.caller) | {"seconds": self._seconds}

    def keep(self, hold: Hold) -> None:
        """Keeps the hold's row fresh until it is settled."""
        self._due[hold] = time.monotonic() + (self._seconds / 4 if hold.written else WRITE_AFTER_SECONDS)

    async def _write_due(self) -> None:
        moment = time.monotonic()
        if not (due := [hold for hold, at in self._due.items() if at <= moment]):
            return
        rows, done = [self.row(hold) for hold in due], asyncio.Event()
        self._writing = dict.fromkeys(due, done)
        for hold in due:
            hold.written = hold.written or None
        try:
            await self._database.transact(lambda connection: connection.execute(WRITE, rows).close())
            for hold in due:
                hold.written = True
                if hold in self._due:
                    self.keep(hold)
        finally:
            self._writing = {}
            done.set()

    async def _charge_lost(self) -> None:
        """The provider bills for a call whose router died, so a crash must not give its money back."""

        def charge(connection: Connection, hold_id: str) -> None:
            lost = quota_holds.update().where(_holds.id == hold_id, EXPIRED, ~_holds.charged)
            if row := connection.execute(lost.values(charged=True).returning(quota_holds)).first():
                connection.execute(ADD_USAGE, _estimate(row, 1))

        for row in await self._database.fetch(LOST):
            await self._database.transact(partial(charge, hold_id=row.id))

    async def _prune(self) -> None:
        old = _holds.expires_at < now() - DAY_SECONDS, _holds.day < str(today())
        await self._database.execute(quota_holds.delete().where(_holds.charged, *old))

    async def settle(self, hold: Hold, usage: Usage) -> None:
        """Swaps the hold for what was really spent. If the database is down, that is done when it is back."""
        spent = usage_row(hold.caller, hold.agent, hold.model, hold.calls, usage) if usage.input_tokens else None

        def swap(connection: Connection) -> None:
            row = connection.execute(RELEASE, {"id": hold.id}).first()
            if row and row.charged:
                connection.execute(ADD_USAGE, _estimate(row, -1))
            # A row that was written and is gone was swapped by an earlier try, whose commit went unseen.
            if spent and (row or not hold.written):
                connection.execute(ADD_USAGE, spent)

        async def write() -> None:
            if hold.written is not False:
                await self._database.transact(swap)
            elif spent:
                await self._database.execute(ADD_USAGE, spent)

        async def write_soon() -> None:
            if writing:
                await writing.wait()
            try:
                await write()
            except Outage:
                self._lifecycle.spawn(patiently(write))

        self._due.pop(hold, None)
        # A write of the row that is on its way must land first, or it would bring the row back.
        writing = self._writing.get(hold)
        await (self._lifecycle.shielded(write_soon()) if writing else write_soon())


def _estimate(hold: Record, sign: int) -> dict[str, Any]:
    """What a lost attempt adds to the totals, or with a sign of -1 what takes that back."""
    key = {column.name: getattr(hold, column.name) for column in usage_totals.primary_key}
    spent = {name: sign * getattr(hold, name) for name in ("calls", "input_tokens", "output_tokens")}
    spent["cost_usd"] = sign * (hold.input_usd + hold.output_usd)
    return {**key, **dict.fromkeys(AMOUNTS, 0), **spent, "estimated": True, "unpriced": hold.unpriced}


def is_unmetered(caller: Caller) -> bool:
    """Replays and tests use only the tenant's quotas, unless a member could get round their own by replaying."""
    return bool(caller.apart) and caller.role not in (ROLE_MEMBER, ROLE_REVIEWER, ROLE_SERVICE)


def scope_of(caller: Caller) -> dict[str, Any]:
    return {"tenant": caller.tenant, "day": str(today()), "user_id": caller.user}
