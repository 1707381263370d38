"""Daily quotas: reserved before an attempt, and settled after it."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, case, func, literal, select, union_all

from runyard.kit.errors import Outage, ResourceExhausted
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.node import Node
from runyard.kit.retry import patiently, pause
from runyard.kit.sql import Record, now
from runyard.router.tables import quota_holds, usage_totals
from runyard.router.usage import ADD_USAGE, AMOUNTS, today, usage_row
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import Quota

DAY_SECONDS = 86400
# How long a call waits for others' reservations to settle, since they nearly always spend less than they hold.
WAIT_SECONDS = 5
_holds, _totals = quota_holds.c, usage_totals.c
_expired = _holds.expires_at < now()


def _standing(per_user: bool) -> Select[Any, Any, Any]:
    """Calls, money spent and money held. It is one statement so that a settlement is seen whole or not at all."""
    totals = select(_totals.calls, _totals.cost_usd.label("spent"), literal(0.0).label("held"))
    holds = select(
        case((_holds.charged, 0), else_=_holds.calls),
        literal(0.0),
        case((_holds.charged & _expired, 0.0), else_=_holds.cost_usd),
    )
    scope = ("tenant", "day", "user_id") if per_user else ("tenant", "day")
    parts = (
        query.where(*(columns[name] == bindparam(name) for name in scope))
        for query, columns in ((totals, _totals), (holds, _holds))
    )
    return select(*(func.coalesce(func.sum(column), 0) for column in union_all(*parts).subquery().c))


STANDING = {"user": _standing(per_user=True), "tenant": _standing(per_user=False)}
LOCK = select(func.pg_advisory_xact_lock(func.hashtextextended(bindparam("scope"), 0)))
INSERT = quota_holds.insert().values(expires_at=now() + bindparam("seconds"))
RELEASE = quota_holds.delete().where(_holds.id == bindparam("id")).returning(quota_holds)
LOST = select(_holds.id).where(_expired, ~_holds.charged)


class Standing(NamedTuple):
    name: str
    limit: float
    used: float
    held: float

    @property
    def left(self) -> float:
        return self.limit - self.used

    @property
    def is_money(self) -> bool:
        return "cost" in self.name


@dataclass
class Hold:
    caller: Caller
    agent: str
    model: str
    # 1 unless an earlier attempt of this call was counted.
    calls: int
    # What is charged if nobody settles the hold.
    sent: Usage = field(default_factory=Usage)
    id: str = field(default_factory=lambda: new_id("hold"))
    cost_usd: float = 0
    # The quota that gave less money than was asked for, if one did.
    limited_by: str = ""


def exceeded(name: str, limit: float) -> ResourceExhausted:
    message = f"the quota {name} of {limit:g} is used up; it starts again at 00:00 UTC"
    return ResourceExhausted("QUOTA_EXCEEDED", message, retry_after=DAY_SECONDS - time.time() % DAY_SECONDS)


class Quotas:
    def __init__(self, node: Node) -> None:
        self._node, self._database = node, node.database
        self.limits: dict[str, float] = node.settings.quotas.model_dump(exclude_none=True)
        self.limit_cost = any("cost" in name for name in self.limits)
        self._scopes = [scope for scope in STANDING if any(name.endswith(scope) for name in self.limits)]
        self._hold_seconds = 2 * node.settings.lease_seconds
        self._in_flight: set[str] = set()

    async def start(self) -> None:
        if self.limits:
            if self._node.alone:
                await self._database.execute(quota_holds.update().values(expires_at=0))
                await self._charge_lost()
            self._node.lifecycle.every(self._hold_seconds / 3, self._renew)
            self._node.lifecycle.every(DAY_SECONDS, self._prune)

    async def _renew(self) -> None:
        if self._in_flight:
            mine = quota_holds.update().where(_holds.id.in_(list(self._in_flight)))
            await self._database.execute(mine.values(expires_at=now() + self._hold_seconds))
        await self._charge_lost()

    async def _charge_lost(self) -> None:
        """The provider bills for a call whose router died, so a crash must not give its money back."""

        def charge(connection: Connection, hold_id: str) -> None:
            lost = quota_holds.update().where(_holds.id == hold_id, _expired, ~_holds.charged)
            if row := connection.execute(lost.values(charged=True).returning(quota_holds)).first():
                connection.execute(ADD_USAGE, _estimate(row, 1))

        for row in await self._database.fetch(LOST):
            await self._database.transact(partial(charge, hold_id=row.id))

    async def _prune(self) -> None:
        old = _holds.expires_at < now() - DAY_SECONDS, _holds.day < str(today())
        await self._database.execute(quota_holds.delete().where(_holds.charged, *old))

    def _standings(self, connection: Connection, caller: Caller) -> list[Standing]:
        standings = []
        for scope in self._scopes:
            calls, spent, held = map(float, connection.execute(STANDING[scope], _scope(caller)).one())
            amounts = {f"daily_model_calls_per_{scope}": (calls, 0.0), f"daily_cost_usd_per_{scope}": (spent, held)}
            standings += [Standing(name, self.limits[name], *amounts[name]) for name in amounts if name in self.limits]
        return standings

    async def report(self, caller: Caller) -> list[Quota]:
        standings = await self._database.transact(partial(self._standings, caller=caller)) if self.limits else []
        return [Quota(name=name, limit=limit, used=used + held) for name, limit, used, held in standings]

    async def reserve(self, hold: Hold, least_usd: float, most_usd: float) -> None:
        """Holds the call, and as much of `most_usd` as the day has left. Settle the hold even if this raises."""
        if not self.limits:
            return
        deadline, attempt = time.monotonic() + WAIT_SECONDS, 0
        while blocker := await self._try(hold, least_usd, most_usd):
            if time.monotonic() > deadline:
                message = f"calls in progress hold what is left of the quota {blocker}; try again shortly"
                raise ResourceExhausted("QUOTA_HELD", message, retry_after=WAIT_SECONDS)
            await pause(attempt := attempt + 1)

    def _insert(self, connection: Connection, hold: Hold, least_usd: float, most_usd: float) -> str | None:
        """Gives the name of a quota whose money others hold, or else writes the hold."""
        caller = hold.caller
        if self._database.postgres:
            widest = caller.tenant if "tenant" in self._scopes else f"{caller.tenant}/{caller.user}"
            connection.execute(LOCK, {"scope": f"quota/{widest}"})
        standings = self._standings(connection, caller)
        for quota in standings:
            needed = least_usd if quota.is_money else hold.calls
            if needed and needed > quota.left:
                raise exceeded(quota.name, quota.limit)
        purses = [quota for quota in standings if quota.is_money and most_usd]
        hold.cost_usd, hold.limited_by = min([(most_usd, ""), *((quota.left, quota.name) for quota in purses)])
        for quota in purses:
            if hold.cost_usd > quota.left - quota.held:
                return quota.name
        values = {name: getattr(hold, name) for name in ("id", "agent", "model", "calls", "cost_usd")}
        values |= {"input_tokens": hold.sent.input_tokens, "input_usd": hold.sent.cost_usd}
        connection.execute(INSERT, _scope(caller) | values | {"seconds": self._hold_seconds})
        self._in_flight.add(hold.id)
        return None

    async def _try(self, hold: Hold, least_usd: float, most_usd: float) -> str | None:
        insert = partial(self._insert, hold=hold, least_usd=least_usd, most_usd=most_usd)
        writing = asyncio.ensure_future(self._database.transact(insert))
        try:
            return await asyncio.shield(writing)
        except asyncio.CancelledError:
            # The hold may yet be written, and its release must come after that.
            await asyncio.gather(writing, return_exceptions=True)
            raise

    async def settle(self, hold: Hold, usage: Usage) -> None:
        """Swaps the hold for what was really spent. If the database is down, that is done when it is back."""
        held = hold.id in self._in_flight
        spent = usage_row(hold.caller, hold.agent, hold.model, hold.calls, usage) if usage.input_tokens else None

        def swap(connection: Connection) -> None:
            row = connection.execute(RELEASE, {"id": hold.id}).first()
            if row and row.charged:
                connection.execute(ADD_USAGE, _estimate(row, -1))
            if row and spent:
                connection.execute(ADD_USAGE, spent)

        async def write() -> None:
            if held:
                await self._database.transact(swap)
            elif spent:
                await self._database.execute(ADD_USAGE, spent)

        self._in_flight.discard(hold.id)
        try:
            await write()
        except Outage:
            self._node.lifecycle.spawn(patiently(write))


def _estimate(hold: Record, sign: int) -> dict[str, Any]:
    """What a lost attempt adds to the totals, or with a sign of -1 what takes that back."""
    key = {column.name: getattr(hold, column.name) for column in usage_totals.primary_key}
    spent = {"calls": sign * hold.calls, "input_tokens": sign * hold.input_tokens, "cost_usd": sign * hold.input_usd}
    return {**key, **dict.fromkeys(AMOUNTS, 0), **spent, "estimated": True}


def _scope(caller: Caller) -> dict[str, Any]:
    return {"tenant": caller.tenant, "day": str(today()), "user_id": caller.user}
