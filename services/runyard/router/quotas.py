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
from runyard.kit.sql import now
from runyard.router.tables import quota_holds, usage_totals
from runyard.router.usage import ADD_USAGE, today
from runyard.v1.router_pb2 import Quota

DAY_SECONDS = 86400
# How long a call waits for others' reservations to settle, since they nearly always spend less than they hold.
WAIT_SECONDS = 5
_holds, _totals = quota_holds.c, usage_totals.c


def _standing(per_user: bool) -> Select[Any, Any, Any]:
    """Calls, money spent and money held. It is one statement so that a settlement is seen whole or not at all."""
    live_cost = case((_holds.expires_at > now(), _holds.cost_usd), else_=0.0)
    parts = []
    for columns, spent, held in ((_totals, _totals.cost_usd, literal(0.0)), (_holds, literal(0.0), live_cost)):
        scope = [columns[name] == bindparam(name) for name in ("tenant", "day", *["user_id"] * per_user)]
        parts.append(select(columns.calls, spent.label("spent"), held.label("held")).where(*scope))
    return select(*(func.coalesce(func.sum(column), 0) for column in union_all(*parts).subquery().c))


STANDING = {"user": _standing(per_user=True), "tenant": _standing(per_user=False)}
LOCK = select(func.pg_advisory_xact_lock(func.hashtextextended(bindparam("scope"), 0)))
INSERT = quota_holds.insert().values(expires_at=now() + bindparam("seconds"))
RELEASE = quota_holds.delete().where(_holds.id == bindparam("id"))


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
    # 1 unless an earlier attempt of this call was counted.
    calls: int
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
            self._node.lifecycle.every(self._hold_seconds / 3, self._renew)
            self._node.lifecycle.every(DAY_SECONDS, self._prune)

    async def _renew(self) -> None:
        if self._in_flight and self.limit_cost:
            mine = quota_holds.update().where(_holds.id.in_(list(self._in_flight)))
            await self._database.execute(mine.values(expires_at=now() + self._hold_seconds))

    async def _prune(self) -> None:
        await self._database.execute(
            quota_holds.delete().where(_holds.expires_at < now() - DAY_SECONDS, _holds.day < str(today()))
        )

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
                raise ResourceExhausted("QUOTA_EXCEEDED", message, retry_after=WAIT_SECONDS)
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
        values = {"id": hold.id, "calls": hold.calls, "cost_usd": hold.cost_usd, "seconds": self._hold_seconds}
        connection.execute(INSERT, _scope(caller) | values)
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

    async def settle(self, hold: Hold, spent: dict[str, Any] | None) -> None:
        """Swaps the hold for what was really spent. If the database is down, that is done when it is back."""
        held = hold.id in self._in_flight

        def swap(connection: Connection) -> None:
            if connection.execute(RELEASE, {"id": hold.id}).rowcount and spent:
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


def _scope(caller: Caller) -> dict[str, Any]:
    return {"tenant": caller.tenant, "day": str(today()), "user_id": caller.user}
