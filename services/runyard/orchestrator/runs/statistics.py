"""Totals of finished runs."""

import time

from sqlalchemy import func, select

from runyard.kit.identity import Caller
from runyard.kit.ids import first_id
from runyard.kit.messages import seconds_of
from runyard.kit.sql import Database
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.runs.queries import _owned
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb

STATS_DAYS = 30


async def stats(database: Database, caller: Caller, request: api.GetRunStatsRequest) -> api.GetRunStatsResponse:
    since = seconds_of(request.since) if request.HasField("since") else time.time() - STATS_DAYS * 86400
    states = {
        "succeeded": pb.RUN_STATE_SUCCEEDED,
        "failed": pb.RUN_STATE_FAILED,
        "cancelled": pb.RUN_STATE_CANCELLED,
    }
    query = (
        select(runs.c.end_day.label("day"), runs.c.agent)
        .add_columns(*(func.count().filter(runs.c.state == state).label(name) for name, state in states.items()))
        .add_columns(*(func.sum(column).label(column.name) for column in runs.c["active_seconds", "cost_usd"]))
        .where(_owned(caller), runs.c.id >= first_id("run", since), runs.c.ended_at.is_not(None))
        .group_by(runs.c.end_day, runs.c.agent)
        .order_by(runs.c.end_day, runs.c.agent)
    )
    return api.GetRunStatsResponse(stats=[api.RunStats(**row._asdict()) for row in await database.fetch(query)])
