"""Carries tests to their end. One replica holds a test's lease. If it dies, another goes on from the trials made."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import ColumnElement, select

from runyard.kit.errors import Outage
from runyard.kit.identity import Caller
from runyard.kit.node import Lifecycle
from runyard.kit.retry import patiently
from runyard.kit.sharing import offload
from runyard.kit.sql import Database, Record, now
from runyard.orchestrator.cases.comparison import add_up, decide
from runyard.orchestrator.cases.store import BRIEFS, cases_of, results_of
from runyard.orchestrator.cases.tables import cases, tests, trials
from runyard.orchestrator.cases.trials import Slot, Testing, Trials
from runyard.v1 import cases_pb2 as pb
from runyard.v1.stored_cases_pb2 import TestSpec

LOOK_SECONDS = 3
_DUE = tests.c.due_at <= now()
_UNENDED = tests.c.due_at.is_not(None)
_ALL_DUE = select(tests.c.id).where(_DUE)


class Tester:
    def __init__(self, database: Database, lifecycle: Lifecycle, trials: Trials, instance: str, lease: float) -> None:
        self._database, self._lifecycle, self._trials = database, lifecycle, trials
        self._instance, self._lease = instance, lease
        self._held: dict[str, tuple[Testing, asyncio.Task[None]]] = {}

    async def take_up_due(self) -> None:
        for row in await self._database.fetch(_ALL_DUE):
            await self.take_up(row.id)

    async def take_up(self, test_id: str) -> None:
        if test_id in self._held or self._lifecycle.draining.is_set():
            return
        if (row := await self._extend_lease(test_id, _DUE)) and test_id not in self._held:
            spec = TestSpec.FromString(row.spec)
            caller = Caller(row.tenant, row.user_id, spec.role, spec.actor)
            testing = Testing(pb.Test.FromString(row.brief), spec, caller, set())
            task = self._lifecycle.spawn(self._work(row, testing))
            self._held[test_id] = testing, task
            task.add_done_callback(lambda _: self._held.pop(test_id))

    async def cancel(self, row: Record) -> None:
        """An owner on another replica learns of it as it renews its lease."""
        await self._end(row, cancelled=True)
        if held := self._held.get(row.id):
            held[1].cancel()
            await self._trials.cancel_runs(held[0])

    async def hand_over(self) -> None:
        """Before the runs are handed over, so that no trial takes the shutdown for its result."""
        if tasks := {id: task for id, (_, task) in self._held.items()}:
            for task in tasks.values():
                task.cancel()
            own = tests.c.id.in_(tasks) & (tests.c.owner == self._instance) & _UNENDED
            with suppress(Outage):
                await self._database.execute(tests.update().where(own).values(due_at=now()))

    async def _extend_lease(self, test_id: str, provided: ColumnElement[bool]) -> Record | None:
        update = tests.update().where(tests.c.id == test_id, provided).returning(tests)
        rows = await self._database.execute(update.values(owner=self._instance, due_at=now() + self._lease))
        return rows[0] if rows else None

    async def _work(self, row: Record, testing: Testing) -> None:
        making = asyncio.create_task(self._make_trials(row, testing))
        try:
            while not (await asyncio.wait([making], timeout=self._lease / 3))[0]:
                if not await patiently(
                    lambda: self._extend_lease(row.id, (tests.c.owner == self._instance) & _UNENDED)
                ):
                    making.cancel()
                    # If another replica has it now, that one wants the runs.
                    if not await self._database.fetch(select(tests.c.id).where(tests.c.id == row.id, _UNENDED)):
                        await self._trials.cancel_runs(testing)
                    return
            making.result()
        finally:
            making.cancel()
        await patiently(lambda: self._end(row))

    async def _make_trials(self, row: Record, testing: Testing) -> None:
        slots = await patiently(lambda: self._slots_left(row, testing.test))

        async def one_by_one() -> None:
            for slot in slots:
                await self._trials.make(testing, slot)

        async with asyncio.TaskGroup() as group:
            for _ in range(testing.spec.parallel):
                group.create_task(one_by_one())

    async def _slots_left(self, row: Record, test: pb.Test) -> Iterator[Slot]:
        """The sides alternate, and take turns to go first, so that a warm cache or a slow spell favours neither."""
        made = select(*trials.c["case_id", "of_baseline", "number"]).where(trials.c.test_id == row.id)
        done = {Slot(*each) for each in await self._database.fetch(made)}
        listed = await self._database.fetch(select(cases.c.id).where(cases_of(row)).order_by(cases.c.id))
        sides = [False, True] if test.HasField("baseline") else [False]
        slots = (
            Slot(case.id, side, number)
            for position, case in enumerate(listed)
            for number in range(test.repeats)
            for side in sides[:: -1 if (position + number) % 2 else 1]
        )
        return (slot for slot in slots if slot not in done)

    async def _end(self, row: Record, cancelled: bool = False) -> None:
        test, database = pb.Test.FromString(row.brief), self._database
        results = await results_of(database, row, await database.fetch(BRIEFS.where(cases_of(row))), None)
        await offload(add_up, test, results)
        test.trials_done = test.agent.trials + test.baseline.trials
        test.end_time.FromNanoseconds(time.time_ns())
        if cancelled:
            test.state, test.verdict = pb.TEST_STATE_CANCELLED, "It was cancelled."
        else:
            decide(test, results)
        ending = tests.update().where(tests.c.id == row.id, _UNENDED)
        await database.execute(ending.values(brief=test.SerializeToString(), due_at=None))
