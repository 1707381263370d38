"""Daily quotas: an attempt starts only once its call and its money are held."""

import asyncio
import time
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, case, func, literal, select, union_all

from runyard.kit.errors import ResourceExhausted
from runyard.kit.identity import Caller
from runyard.kit.retry import pause
from runyard.kit.settings import router as settings
from runyard.kit.sql import Database
from runyard.router.holds import DAY_SECONDS, EXPIRED, UNMETERED, WRITE, Hold, Holds, is_unmetered, scope_of
from runyard.router.tables import quota_holds, usage_totals
from runyard.v1.router_pb2 import Quota

# How long a call waits for others' reservations to settle, since they nearly always spend less than they hold.
WAIT_SECONDS = 5
_holds, _totals = quota_holds.c, usage_totals.c


def _standing(per_user: bool) -> Select[Any, Any, Any]:
    """Calls, money spent and money held. It is one statement so that a settlement is seen whole or not at all."""
    totals = select(_totals.calls, _totals.cost_usd.label("spent"), literal(0.0).label("held"))
    holds = select(
        case((_holds.charged, 0), else_=_holds.calls),
        literal(0.0),
        case((_holds.charged & EXPIRED, 0.0), else_=_holds.cost_usd),
    )
    if per_user:
        totals = totals.where(~_totals.agent.startswith(UNMETERED))
        holds = holds.where(~_holds.agent.startswith(UNMETERED))
    scope = ("tenant", "day", "user_id") if per_user else ("tenant", "day")
    parts = (
        query.where(*(columns[name] == bindparam(name) for name in scope))
        for query, columns in ((totals, _totals), (holds, _holds))
    )
    return select(*(func.coalesce(func.sum(column), 0) for column in union_all(*parts).subquery().c))


STANDING = {"user": _standing(per_user=True), "tenant": _standing(per_user=False)}
LOCK = select(func.pg_advisory_xact_lock(func.hashtextextended(bindparam("scope"), 0)))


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


def exceeded(name: str, limit: float) -> ResourceExhausted:
    message = f"the quota {name} of {limit:g} is used up; it starts again at 00:00 UTC"
    return ResourceExhausted("QUOTA_EXCEEDED", message, retry_after=DAY_SECONDS - time.time() % DAY_SECONDS)


class Quotas:
    def __init__(self, database: Database, holds: Holds, limits: settings.Quotas) -> None:
        self._database, self._holds = database, holds
        self.limits: dict[str, float] = limits.model_dump(exclude_none=True)
        self.limit_cost = any("cost" in name for name in self.limits)
        self._scopes = [scope for scope in STANDING if any(name.endswith(scope) for name in self.limits)]

    def _standings(self, connection: Connection, caller: Caller) -> list[Standing]:
        standings = []
        for scope in self._scopes:
            if scope == "user" and is_unmetered(caller):
                continue
            calls, spent, held = map(float, connection.execute(STANDING[scope], scope_of(caller)).one())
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

    def _insert(
        self, connection: Connection, hold: Hold, row: dict[str, Any], least_usd: float, most_usd: float
    ) -> str | None:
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
        connection.execute(WRITE, row | {"cost_usd": hold.cost_usd})
        hold.written = True
        return None

    async def _try(self, hold: Hold, least_usd: float, most_usd: float) -> str | None:
        insert = partial(self._insert, hold=hold, row=self._holds.row(hold), least_usd=least_usd, most_usd=most_usd)
        writing = asyncio.ensure_future(self._database.transact(insert))
        try:
            return await asyncio.shield(writing)
        except asyncio.CancelledError:
            # The hold may yet be written, and its release must come after that.
            await asyncio.gather(writing, return_exceptions=True)
            raise
