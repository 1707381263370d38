"""Totals of what was spent, by day, user, agent and model."""

from datetime import UTC, date, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, bindparam

from runyard.kit.audit import audit
from runyard.kit.errors import InvalidArgument
from runyard.kit.identity import Caller
from runyard.kit.sql import Database, upsert
from runyard.kit.sql.paging import fetch_page
from runyard.router.tables import quota_holds, usage_totals
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import GetUsageRequest, GetUsageResponse

DEFAULT_DAYS = 30
AMOUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "cost_usd")
FLAGS = ("estimated", "unpriced")

_totals = usage_totals.c
_insert = upsert(usage_totals).values({column.name: bindparam(column.name) for column in _totals})
ADD_USAGE = _insert.on_conflict_do_update(
    index_elements=usage_totals.primary_key.columns,
    set_={name: _totals[name] + _insert.excluded[name] for name in ("calls", *AMOUNTS)}
    | {name: _totals[name] | _insert.excluded[name] for name in FLAGS},
)


def today() -> date:
    return datetime.now(UTC).date()


def usage_row(caller: Caller, agent: str, model: str, calls: int, usage: Usage) -> dict[str, Any]:
    key = {"tenant": caller.tenant, "day": str(today()), "user_id": caller.user, "agent": agent, "model": model}
    return key | {"calls": calls} | {name: getattr(usage, name) for name in (*AMOUNTS, *FLAGS)}


async def list_usage(database: Database, request: GetUsageRequest, caller: Caller) -> GetUsageResponse:
    last = _day("last_day", request.last_day) or today()
    first = _day("first_day", request.first_day) or max(last, date.min + timedelta(DEFAULT_DAYS)) - timedelta(
        DEFAULT_DAYS - 1
    )
    query = usage_totals.select().where(_totals.tenant == caller.tenant, _totals.day.between(str(first), str(last)))
    if request.user or not caller.is_admin:
        query = query.where(_totals.user_id == caller.subject(request.user))
    order = [_totals.day, _totals.user_id, _totals.agent, _totals.model]
    rows, token = await fetch_page(database, query, order, request, descending=True)
    response = GetUsageResponse(next_page_token=token)
    for row in rows:
        usage = Usage(**{name: getattr(row, name) for name in (*AMOUNTS, *FLAGS)})
        response.totals.add(
            day=row.day, user=row.user_id, agent=row.agent, model=row.model, calls=row.calls, usage=usage
        )
    return response


def _day(field: str, text: str) -> date | None:
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        raise InvalidArgument("BAD_REQUEST", f"{field} must be a date as YYYY-MM-DD", fields={field: "bad"}) from None


def erase_usage(connection: Connection, caller: Caller, user: str) -> None:
    theirs = usage_totals.delete().where(_totals.tenant == caller.tenant, _totals.user_id == user)
    if rows := connection.execute(theirs.returning(usage_totals)).all():
        for row in rows:
            connection.execute(ADD_USAGE, row._asdict() | {"user_id": ""})
        audit(connection, caller, "usage.erase", user)
    holds = quota_holds.update().where(quota_holds.c.tenant == caller.tenant, quota_holds.c.user_id == user)
    connection.execute(holds.values(user_id=""))
