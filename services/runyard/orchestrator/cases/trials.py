"""One run of one case, and its checks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sqlalchemy import bindparam, select

from runyard.kit.errors import NotFound, Outage, ResourceExhausted, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.retry import patiently
from runyard.kit.rpc.peers import Peers
from runyard.kit.sharing import offload
from runyard.kit.sql import Database, upsert
from runyard.orchestrator.cases import judge
from runyard.orchestrator.cases.checks import misses_of
from runyard.orchestrator.cases.examples import to_example
from runyard.orchestrator.cases.store import read_case
from runyard.orchestrator.cases.tables import cases, trials
from runyard.orchestrator.engine.log import read_log
from runyard.orchestrator.engine.tables import BRIEF_LENGTH
from runyard.orchestrator.runs.intake import Intake
from runyard.orchestrator.runs.queries import RunQueries
from runyard.orchestrator.runs.removal import Removal
from runyard.v1.cases_pb2 import Test, Trial
from runyard.v1.orchestrator_pb2 import WaitRunRequest
from runyard.v1.run_pb2 import RUN_STATE_FAILED, RUN_STATE_SUCCEEDED, Run
from runyard.v1.stored_cases_pb2 import StoredCase, TestSpec

log = logging.getLogger(__name__)

_CASE = select(cases).where(cases.c.id == bindparam("case"))
_GIVEN = trials.c["of_baseline", "number", "body"]
# Only while its case is there, so that no answer outlasts the erasure of the user who asked.
_RECORD = (
    upsert(trials)
    .from_select(
        ["case_id", "test_id", *_GIVEN.keys()],
        select(cases.c.id, cases.c.test_id, *(bindparam(f"new_{each.name}", type_=each.type) for each in _GIVEN))
        .where(cases.c.id == bindparam("case"))
        .with_for_update(read=True),
    )
    .on_conflict_do_nothing()
)


class Slot(NamedTuple):
    """Which of a test's trials."""

    case_id: str
    of_baseline: bool
    number: int


@dataclass(frozen=True)
class Testing:
    """A test that this process works on."""

    test: Test
    spec: TestSpec
    caller: Caller
    # The ids of its runs that may not have ended.
    running: set[str]


@dataclass(frozen=True)
class Trials:
    database: Database
    peers: Peers
    intake: Intake
    queries: RunQueries
    removal: Removal
    wait: Callable[[WaitRunRequest, Caller], Awaitable[Run]]

    async def make(self, testing: Testing, slot: Slot) -> None:
        """Safe to repeat: a slot always gives the same run, and its first result stays. An erased case gets none."""
        while True:
            try:
                trial = await patiently(lambda: self._try(testing, slot))
            except RunyardError as error:
                if isinstance(error, ResourceExhausted) and error.reason in ("RATE_LIMITED", "QUEUE_FULL"):
                    await asyncio.sleep(error.retry_after or 1)
                    continue
                trial = Trial(unanswered=True, misses=[f"the run was refused: {error.message}"])
            except Exception:
                log.exception("a trial failed", extra={"test": testing.test.id})
                trial = Trial(unanswered=True, misses=["an internal error; the server's log has the cause"])
            break
        values = {"case": slot.case_id, "new_of_baseline": slot.of_baseline, "new_number": slot.number}
        await patiently(lambda: self.database.execute(_RECORD, values | {"new_body": trial.SerializeToString()}))

    async def cancel_runs(self, testing: Testing) -> None:
        for run_id in list(testing.running):
            try:
                await self.removal.cancel(testing.caller, await self.queries.find(testing.caller, run_id))
            except (NotFound, Outage):
                continue  # It holds its writes back, so it may as well run to its end.

    async def _try(self, testing: Testing, slot: Slot) -> Trial:
        caller, find_case = testing.caller, partial(self.database.fetch_one, _CASE, {"case": slot.case_id})
        if (stored := await find_case()) is None:
            return Trial()
        case = await read_case(self.database, stored)
        run = await self._start(testing, slot, case)
        if await patiently(find_case) is None:
            # The erasure that has just removed the case may have looked for its runs before this one was there.
            await patiently(partial(self.removal.erase_run, caller.tenant, run.id))
            return Trial()
        testing.running.add(run.id)
        run = await self.wait(WaitRunRequest(id=run.id), caller)
        row = await self.queries.find(caller, run.id)
        if row.ended_at is None:
            await self.removal.cancel(caller, row)
        testing.running.discard(run.id)
        trial = Trial(run_id=run.id, output=run.output[:BRIEF_LENGTH], usage=run.usage)
        trial.active_seconds = run.active_time.ToTimedelta().total_seconds()
        if run.state != RUN_STATE_SUCCEEDED:
            failed, trial.unanswered = run.state == RUN_STATE_FAILED, True
            other = "the run was cancelled, or stopped to wait for an answer"
            trial.misses.append(f"the run failed: {run.error.message}" if failed else other)
            return trial
        entries = [entry async for entry in read_log(self.database, row)]
        trial.misses.extend(await offload(list, misses_of(case.example, run, entries)))
        if case.example.judge:
            request = judge.request_for(testing.test.judge_model, to_example(case), run, entries)
            await judge.judge(self.peers, caller, request, trial)
        return trial

    async def _start(self, testing: Testing, slot: Slot, case: StoredCase) -> Run:
        test, spec, request = testing.test, testing.spec, case.source.request
        case.source.MergeFrom(spec.baseline if slot.of_baseline else spec.agent)
        request.agent = (test.baseline if slot.of_baseline else test.agent).reference
        request.request_id = f"{slot.case_id}/{'baseline' if slot.of_baseline else 'agent'}/{slot.number}"
        request.labels["test"], request.options.hold_writes = test.id, True
        return await self.intake.accept(testing.caller, request, case.source)
