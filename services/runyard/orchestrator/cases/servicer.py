"""CaseService."""

import time

from sqlalchemy import ColumnElement, Connection, func, select

from runyard.ext.problems import under
from runyard.kit import payloads
from runyard.kit.audit import audit
from runyard.kit.errors import FailedPrecondition, NotFound
from runyard.kit.identity import Caller
from runyard.kit.messages import timestamp
from runyard.kit.sharing import offload
from runyard.kit.sql import Database, Record, upsert
from runyard.kit.sql.paging import fetch_page
from runyard.orchestrator.agents.checks import check_problems, refuse
from runyard.orchestrator.cases.comparison import add_up, decide
from runyard.orchestrator.cases.examples import checks_in, left_out, to_example
from runyard.orchestrator.cases.intake import TestIntake, brief_of
from runyard.orchestrator.cases.store import BRIEFS, KEPT, cases_of, delete_cases, read_case, results_of, visible
from runyard.orchestrator.cases.tables import cases, tests, trials
from runyard.orchestrator.cases.tester import Tester
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.runs.apart import precedent_of
from runyard.orchestrator.runs.queries import RunQueries
from runyard.v1 import cases_pb2 as pb
from runyard.v1.run_pb2 import RUN_PURPOSE_TEST
from runyard.v1.stored_cases_pb2 import StoredCase

_TESTS = select(*tests.c["id", "tenant", "agent", "brief", "due_at"])


def _shown(test: Record, caller: Caller) -> ColumnElement[bool]:
    """One user may hold an admin's key and an author's, and only the first may see cases from others' runs."""
    return cases_of(test) & visible(cases, caller)


class CaseServicer:
    def __init__(self, database: Database, queries: RunQueries, intake: TestIntake, tester: Tester) -> None:
        self._database, self._queries, self._intake, self._tester = database, queries, intake, tester

    async def SaveCase(self, request: pb.SaveCaseRequest, caller: Caller) -> pb.Case:
        run = await self._queries.find(caller, request.run_id)
        if run.ended_at is None:
            raise FailedPrecondition("RUN_UNFINISHED", "a run becomes a case once it has ended")
        refuse(under("example", await offload(list, check_problems(request.example))))
        source = await precedent_of(self._database, run, RUN_PURPOSE_TEST)
        source.ClearField("agents")
        user = source.apart.user
        stored = StoredCase(example=checks_in(request.example), source=source)
        stored.example.name = stored.example.name or run.id
        case = pb.Case(id=f"case_{run.id.partition('_')[2]}", agent=run.agent, run_id=run.id, user=user)
        case.MergeFrom(pb.Case(example=brief_of(stored), left_out=left_out(source), create_time=timestamp(time.time())))
        packed = payloads.pack(stored)
        values = {"brief": case.SerializeToString(), "body": packed.data}
        new = {"id": case.id, "tenant": run.tenant, "user_id": user, "agent": run.agent, "test_id": KEPT}

        def save(connection: Connection) -> None:
            # An erasure removes runs and then cases, so a case that is saved while its run is held cannot be missed.
            if not connection.scalar(select(runs.c.id).where(runs.c.id == run.id).with_for_update(read=True)):
                raise NotFound("RUN_NOT_FOUND", f"no run {run.id!r}")
            statement = upsert(cases).values(new | values | {"position": 0, "key": ""})
            connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=values))
            payloads.keep(connection, (run.tenant, user), case.id, packed)
            audit(connection, caller, "case.save", case.id, run=run.id)

        await self._database.transact(save)
        return case

    async def GetCase(self, request: pb.GetCaseRequest, caller: Caller) -> pb.Case:
        row = await self._case(caller, request.id)
        case = pb.Case.FromString(row.brief)
        case.example.CopyFrom(to_example(await read_case(self._database, row)))
        return case

    async def ListCases(self, request: pb.ListCasesRequest, caller: Caller) -> pb.ListCasesResponse:
        query = select(cases.c.id, cases.c.brief).where(visible(cases, caller), cases.c.test_id == KEPT)
        query = query.where(cases.c.agent == request.agent) if request.agent else query
        rows, token = await fetch_page(self._database, query, [cases.c.id], request)
        return pb.ListCasesResponse(cases=[pb.Case.FromString(row.brief) for row in rows], next_page_token=token)

    async def DeleteCase(self, request: pb.DeleteCaseRequest, caller: Caller) -> pb.DeleteCaseResponse:
        row = await self._case(caller, request.id)

        def delete(connection: Connection) -> None:
            delete_cases(connection, [row.id])
            audit(connection, caller, "case.delete", row.id)

        await self._database.transact(delete)
        return pb.DeleteCaseResponse()

    async def StartTest(self, request: pb.StartTestRequest, caller: Caller) -> pb.Test:
        row = await self._intake.accept(caller, request)
        await self._tester.take_up(row.id)
        return await self._with_progress(row)

    async def GetTest(self, request: pb.GetTestRequest, caller: Caller) -> pb.Test:
        row = await self._test(caller, request.id)
        test = await self._with_progress(row)
        if request.against:
            against = await self._test(caller, request.against)
            if row.due_at is not None or against.due_at is not None:
                raise FailedPrecondition("TEST_UNFINISHED", "two tests are compared once both have ended")
            rows = await self._database.fetch(BRIEFS.where(_shown(row, caller)))
            results = [
                each for each in await results_of(self._database, row, rows, _shown(against, caller)) if each.change
            ]
            if not results:
                raise FailedPrecondition("NO_CASES", "these two tests have run no case in common")
            test.baseline.CopyFrom(pb.Test.FromString(against.brief).agent)
            test.cases = len(results)
            await offload(add_up, test, results)
            decide(test, results)
        return test

    async def ListTests(self, request: pb.ListTestsRequest, caller: Caller) -> pb.ListTestsResponse:
        query = _TESTS.where(visible(tests, caller))
        query = query.where(tests.c.agent == request.agent) if request.agent else query
        rows, token = await fetch_page(self._database, query, [tests.c.id], request, descending=True)
        return pb.ListTestsResponse(tests=[await self._with_progress(row) for row in rows], next_page_token=token)

    async def ListCaseResults(self, request: pb.ListCaseResultsRequest, caller: Caller) -> pb.ListCaseResultsResponse:
        row = await self._test(caller, request.id)
        against = _shown(await self._test(caller, request.against), caller) if request.against else None
        query = BRIEFS.where(_shown(row, caller))
        rows, token = await fetch_page(self._database, query, [cases.c.id], request)
        results = await results_of(self._database, row, rows, against)
        return pb.ListCaseResultsResponse(results=results, next_page_token=token)

    async def CancelTest(self, request: pb.CancelTestRequest, caller: Caller) -> pb.Test:
        if (row := await self._test(caller, request.id)).due_at is not None:
            await self._tester.cancel(row)
        return await self._with_progress(await self._test(caller, request.id))

    async def _case(self, caller: Caller, id: str) -> Record:
        query = select(cases).where(cases.c.id == id, cases.c.test_id == KEPT, visible(cases, caller))
        if (row := await self._database.fetch_one(query)) is None:
            raise NotFound("CASE_NOT_FOUND", f"no case {id!r}")
        return row

    async def _test(self, caller: Caller, id: str) -> Record:
        if (row := await self._database.fetch_one(_TESTS.where(tests.c.id == id, visible(tests, caller)))) is None:
            raise NotFound("TEST_NOT_FOUND", f"no test {id!r}")
        return row

    async def _with_progress(self, row: Record) -> pb.Test:
        test = pb.Test.FromString(row.brief)
        if row.due_at is not None:
            [(test.trials_done,)] = await self._database.fetch(select(func.count()).where(trials.c.test_id == row.id))
        return test
