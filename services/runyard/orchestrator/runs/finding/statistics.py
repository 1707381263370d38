"""Totals of the ordinary runs that have ended. They stay when a run is deleted."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Any

from sqlalchemy import Connection, cast, func, select

from runyard.kit.identity import MAX_NAME_LENGTH, Caller
from runyard.kit.sql import Database, Record, column_text, upsert
from runyard.orchestrator.runs.finding.tables import run_totals
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb

STATS_DAYS, DAY = 30, 86400
WHOLE_TENANT = ""

_EPOCH = date(1970, 1, 1)
_KEY = [column.name for column in run_totals.primary_key]
_SUMS = [column for column in run_totals.c if not column.primary_key]
_INSERT = upsert(run_totals)
_ADD = _INSERT.on_conflict_do_update(
    index_elements=_KEY, set_={column.name: column + _INSERT.excluded[column.name] for column in _SUMS}
)


def _date(seconds: float) -> date:
    return _EPOCH + timedelta(min(max(0, seconds // DAY), (date.max - _EPOCH).days))


def _amounts(row: Record, run: pb.Run) -> dict[str, float]:
    return {
        "succeeded": row.state == pb.RUN_STATE_SUCCEEDED,
        "failed": row.state == pb.RUN_STATE_FAILED,
        "cancelled": row.state == pb.RUN_STATE_CANCELLED,
        "active_seconds": run.active_time.seconds + run.active_time.nanos / 1e9,
        "cost_usd": run.usage.cost_usd,
        "unpriced": run.usage.unpriced,
        "rated_good": run.rating == pb.RATING_GOOD,
        "rated_bad": run.rating == pb.RATING_BAD,
    }


def count(connection: Connection, changes: Iterable[tuple[Record, pb.Run, int]]) -> None:
    """Adds each run, or with -1 takes it out."""
    totals: dict[tuple[Any, ...], dict[str, float]] = defaultdict(Counter)  # type: ignore[arg-type]
    for row, run, sign in changes:
        if row.copied_from is not None:
            continue
        reason = column_text(run.error.reason[:MAX_NAME_LENGTH]) if row.state == pb.RUN_STATE_FAILED else ""
        day, amounts = _date(row.ended_at).isoformat(), _amounts(row, run)
        for user in (row.user_id, WHOLE_TENANT):
            sums = totals[row.tenant, user, day, run.agent, run.agent_version, reason]
            for name, amount in amounts.items():
                sums[name] += sign * amount
    # In one order, so that two replicas cannot deadlock.
    if rows := [dict(zip(_KEY, key, strict=True), **totals[key]) for key in sorted(totals)]:
        connection.execute(_ADD, rows)


def erase_statistics(connection: Connection, tenant: str, user: str) -> None:
    """The tenant's own totals stay. Call it once all the user's runs are gone."""
    connection.execute(run_totals.delete().where(run_totals.c.tenant == tenant, run_totals.c.user_id == user))


async def stats(database: Database, caller: Caller, request: api.GetRunStatsRequest) -> api.GetRunStatsResponse:
    since = _date(request.since.seconds if request.HasField("since") else time.time() - STATS_DAYS * DAY)
    row = run_totals.c
    where = [row.tenant == caller.tenant, row.user_id == (WHOLE_TENANT if caller.is_admin else caller.user)]
    where += [row.day >= since.isoformat(), *([row.agent == request.agent] if request.agent else [])]

    async def by(*names: str) -> list[dict[str, Any]]:
        sums = (cast(func.sum(column), column.type).label(column.name) for column in _SUMS)
        query = select(*row[names], *sums).where(*where).group_by(*row[names]).order_by(*row[names])
        return [each._asdict() | {"unpriced": each.unpriced > 0} for each in await database.fetch(query)]

    response = api.GetRunStatsResponse()
    response.since.FromSeconds((since - _EPOCH).days * DAY)
    response.stats.extend(api.RunStats(**each) for each in await by("day", "agent"))
    response.versions.extend(api.RunStats(**each) for each in await by("agent", "agent_version"))
    where.append(row.failed > 0)
    for each in sorted(await by("agent", "agent_version", "reason"), key=lambda each: -each["failed"]):
        response.failures.add(
            agent=each["agent"], agent_version=each["agent_version"], reason=each["reason"], runs=each["failed"]
        )
    return response
