"""Totals of finished runs. They are added to as each run ends, and stay when the run is deleted."""

import time
from datetime import date, timedelta

from sqlalchemy import Connection, cast, func, select

from runyard.kit.identity import Caller
from runyard.kit.sql import Database, upsert
from runyard.orchestrator.runs.tables import run_totals
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb

STATS_DAYS = 30
ANONYMOUS = ""

_EPOCH = date(1970, 1, 1)
_SUMS = [column for column in run_totals.c if not column.primary_key]
_INSERT = upsert(run_totals)
_ADD = _INSERT.on_conflict_do_update(
    index_elements=list(run_totals.primary_key),
    set_={column.name: column + _INSERT.excluded[column.name] for column in _SUMS},
)


def _day(seconds: float) -> str:
    return (_EPOCH + timedelta(min(max(0, seconds // 86400), (date.max - _EPOCH).days))).isoformat()


def count_run(connection: Connection, tenant: str, user: str, run: pb.Run) -> None:
    """Call it once, in the transaction that ends the run."""
    connection.execute(
        _ADD,
        {
            "tenant": tenant,
            "user_id": user,
            "day": _day(run.end_time.seconds),
            "agent": run.agent,
            "succeeded": int(run.state == pb.RUN_STATE_SUCCEEDED),
            "failed": int(run.state == pb.RUN_STATE_FAILED),
            "cancelled": int(run.state == pb.RUN_STATE_CANCELLED),
            "active_seconds": run.active_time.ToMicroseconds() / 1e6,
            "cost_usd": run.usage.cost_usd,
            "unpriced": int(run.usage.unpriced),
        },
    )


def erase_statistics(connection: Connection, tenant: str, user: str) -> None:
    """Takes the user's name off their totals, which the tenant keeps. Call it once all their runs have ended."""
    theirs = run_totals.delete().where(run_totals.c.tenant == tenant, run_totals.c.user_id == user)
    # Two erasures lock the anonymous rows in one order, and so cannot deadlock.
    for row in sorted(connection.execute(theirs.returning(run_totals)), key=lambda row: (row.day, row.agent)):
        connection.execute(_ADD, row._asdict() | {"user_id": ANONYMOUS})


async def stats(database: Database, caller: Caller, request: api.GetRunStatsRequest) -> api.GetRunStatsResponse:
    since = request.since.seconds if request.HasField("since") else time.time() - STATS_DAYS * 86400
    groups = run_totals.c["day", "agent"]
    query = (
        select(*groups, *(cast(func.sum(column), column.type).label(column.name) for column in _SUMS))
        .where(run_totals.c.tenant == caller.tenant, run_totals.c.day >= _day(since))
        .group_by(*groups)
        .order_by(*groups)
    )
    if not caller.is_admin:
        query = query.where(run_totals.c.user_id == caller.user)
    totals = (row._asdict() | {"unpriced": row.unpriced > 0} for row in await database.fetch(query))
    return api.GetRunStatsResponse(stats=[api.RunStats(**each) for each in totals])
