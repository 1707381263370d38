"""Reading, writing and removing the rows of cases and tests."""

import time
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, Select, Table, and_, select

from runyard.kit import payloads
from runyard.kit.identity import Caller
from runyard.kit.ids import first_id
from runyard.kit.sql import Database, Record
from runyard.orchestrator.cases.comparison import change_in
from runyard.orchestrator.cases.tables import cases, tests, trials
from runyard.v1 import cases_pb2 as pb
from runyard.v1.stored_cases_pb2 import StoredCase

BATCH = 200
KEPT = ""
BRIEFS = select(*cases.c["id", "position", "key", "brief"])


def visible(table: Table, caller: Caller) -> ColumnElement[bool]:
    of_tenant = table.c.tenant == caller.tenant
    return of_tenant if caller.is_admin else of_tenant & (table.c.user_id == caller.user)


def cases_of(test: Record) -> ColumnElement[bool]:
    return and_(cases.c.tenant == test.tenant, cases.c.test_id == test.id, cases.c.agent == test.agent)


async def read_case(database: Database, row: Record) -> StoredCase:
    [case] = await payloads.unpack(database, (row.tenant, row.user_id), StoredCase, [row.body])
    return case


async def results_of(
    database: Database, test: Record, rows: Sequence[Record], against: ColumnElement[bool] | None
) -> list[pb.CaseResult]:
    """For some of a test's cases. With another test's cases, for those that both have, with its agent as baseline."""
    own = await _trials(database, [row.id for row in rows])
    theirs, others = own, {row.key: row.id for row in rows}
    if against is not None:
        same_cases = await database.fetch(select(cases.c.key, cases.c.id).where(against))
        others = {row.key: row.id for row in same_cases if row.key in others}
        theirs = await _trials(database, list(others.values()))
    results, count = [], pb.Test.FromString(test.brief).cases
    for row in (row for row in rows if row.key in others):
        example = pb.Case.FromString(row.brief).example
        result = pb.CaseResult(name=example.name, input=example.input, position=row.position, trials=own[row.id, False])
        result.baseline_trials.extend(theirs[others[row.key], against is None])
        result.change = change_in(result, count)
        results.append(result)
    return results


async def _trials(database: Database, case_ids: Sequence[str]) -> dict[tuple[str, bool], list[pb.Trial]]:
    """By case, and by whether they are the baseline's."""
    found = defaultdict(list)
    for start in range(0, len(case_ids), BATCH):
        query = select(trials).where(trials.c.case_id.in_(case_ids[start : start + BATCH])).order_by(trials.c.number)
        for row in await database.fetch(query):
            found[row.case_id, row.of_baseline].append(pb.Trial.FromString(row.body))
    return found


def delete_cases(connection: Connection, ids: Sequence[str]) -> None:
    # In this order: a trial is written only while its case is there, and holds that row until it commits.
    connection.execute(cases.delete().where(cases.c.id.in_(ids)))
    connection.execute(trials.delete().where(trials.c.case_id.in_(ids)))
    payloads.release(connection, ids)


async def _delete_all(database: Database, ids: Select[str]) -> None:
    def batch(connection: Connection) -> bool:
        delete_cases(connection, found := connection.scalars(ids.limit(BATCH)).all())
        return len(found) == BATCH

    while await database.transact(batch):
        pass


async def _delete_tests(database: Database, which: ColumnElement[bool]) -> None:
    while rows := await database.fetch(select(*tests.c["id", "tenant", "agent"]).where(which).limit(BATCH)):
        for test in rows:
            await _delete_all(database, select(cases.c.id).where(cases_of(test)))
            await database.execute(tests.delete().where(tests.c.id == test.id))


async def erase_cases(database: Database, tenant: str, user: str) -> None:
    """The user's tests, the cases made from their runs, and what anybody's test holds of those."""
    await _delete_tests(database, (tests.c.tenant == tenant) & (tests.c.user_id == user))
    await _delete_all(database, select(cases.c.id).where(cases.c.tenant == tenant, cases.c.user_id == user))


async def prune_tests(database: Database, days: float) -> None:
    await _delete_tests(
        database, (tests.c.id < first_id("test", time.time() - days * 86400)) & tests.c.due_at.is_(None)
    )
