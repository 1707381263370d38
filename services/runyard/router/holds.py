"""Records what each attempt spends, so that even one whose router dies is charged."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import Connection, bindparam, case, select

from runyard.kit.errors import Outage
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.node import Lifecycle
from runyard.kit.sql import Database, Record, now, upsert
from runyard.router.tables import quota_holds, usage_totals
from runyard.router.usage import AMOUNTS, UsageRow, add_usage, today, usage_row
from runyard.v1.access_pb2 import ROLE_MEMBER, ROLE_REVIEWER, ROLE_SERVICE
from runyard.v1.message_pb2 import Usage

# Before an agent's name in usage: these calls count towards no user's quota.
UNMETERED = "@"
DAY_SECONDS = 86400
# With no quota to keep, all that is to be written shares one commit this often. A shorter attempt needs no hold.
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
RELEASE = quota_holds.delete().where(_holds.id.in_(bindparam("ids", expanding=True))).returning(quota_holds)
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
    # It was written before its attempt began, under a quota, and so much money is kept for it.
    reserved: bool = False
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
        # Attempts that have ended, each with its row of usage if it spent anything.
        self._ended: dict[Hold, UsageRow | None] = {}
        # One write at a time, or a hold's renewal could land after its release and bring its row back.
        self._writing = asyncio.Lock()

    async def start(self, *, alone: bool) -> None:
        if alone and await self._database.fetch_one(select(_holds.id).where(_holds.expires_at > 0)):
            await self._database.execute(quota_holds.update().values(expires_at=0))
            await self._charge_lost()
        self._lifecycle.every(min(WRITE_AFTER_SECONDS, self._seconds / 6), self._write)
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

    async def settle(self, hold: Hold, usage: Usage) -> None:
        """Swaps the hold for what was really spent: at once under a quota, since the next call may need its money."""
        self._due.pop(hold, None)
        del hold.spent  # It holds the request, which is large.
        spent = usage_row(hold.caller, hold.agent, hold.model, hold.calls, usage) if usage.input_tokens else None
        if spent or hold.written is not False:
            self._ended[hold] = spent
        if hold.reserved:
            await self.flush()

    async def flush(self) -> None:
        """Writes what this router has settled. If the database is down, that is done when it is back."""
        with suppress(Outage):
            await self._lifecycle.shielded(self._write())

    async def flush_everywhere(self) -> None:
        """Also gives the other routers the time to write theirs."""
        await asyncio.sleep(2 * WRITE_AFTER_SECONDS * self._database.postgres)
        await self.flush()

    async def _write(self) -> None:
        async with self._writing:
            moment, ended = time.monotonic(), dict(self._ended)
            due = {hold: self.row(hold) for hold, at in self._due.items() if at <= moment}
            for hold in due:
                hold.written = hold.written or None
            if due or ended:
                await self._database.transact(partial(_record, rows=list(due.values()), ended=ended))
            for hold in ended:
                del self._ended[hold]
            for hold in due:
                hold.written = True
                if hold in self._due:
                    self.keep(hold)

    async def _charge_lost(self) -> None:
        """The provider bills for a call whose router died, so a crash must not give its money back."""

        def charge(connection: Connection, hold_id: str) -> None:
            lost = quota_holds.update().where(_holds.id == hold_id, EXPIRED, ~_holds.charged)
            if row := connection.execute(lost.values(charged=True).returning(quota_holds)).first():
                add_usage(connection, [_estimate(row, 1)])

        for row in await self._database.fetch(LOST):
            await self._database.transact(partial(charge, hold_id=row.id))

    async def _prune(self) -> None:
        old = _holds.expires_at < now() - DAY_SECONDS, _holds.day < str(today())
        await self._database.execute(quota_holds.delete().where(_holds.charged, *old))


def _record(connection: Connection, rows: list[dict[str, Any]], ended: dict[Hold, UsageRow | None]) -> None:
    if rows:
        connection.execute(WRITE, rows)
    ids = [hold.id for hold in ended if hold.written is not False]
    released = {row.id: row for row in connection.execute(RELEASE, {"ids": ids})} if ids else {}
    taken_back = [_estimate(row, -1) for row in released.values() if row.charged]
    # A row that was written and is gone was swapped by an earlier try, whose commit went unseen.
    spent = [row for hold, row in ended.items() if row and (hold.id in released or not hold.written)]
    add_usage(connection, taken_back + spent)


def _estimate(hold: Record, sign: int) -> UsageRow:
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
