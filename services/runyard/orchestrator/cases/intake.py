"""Checks a request for a test, pins its agents and cases, and stores it."""

import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from runyard.ext import Problems
from runyard.ext.problems import repeats, under
from runyard.kit import payloads
from runyard.kit.errors import AlreadyExists, InvalidArgument, PermissionDenied
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id, new_id
from runyard.kit.messages import timestamp
from runyard.kit.sharing import offload
from runyard.kit.sql import Database, Record, now, upsert
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.checks import example_problems, refuse
from runyard.orchestrator.agents.offerings import Offerings
from runyard.orchestrator.cases import judge
from runyard.orchestrator.cases.examples import from_example
from runyard.orchestrator.cases.store import KEPT, read_case, visible
from runyard.orchestrator.cases.tables import cases, tests
from runyard.orchestrator.engine.tables import BRIEF_LENGTH
from runyard.v1 import cases_pb2 as pb
from runyard.v1.agent_pb2 import Example
from runyard.v1.log_pb2 import RunSpec
from runyard.v1.stored_cases_pb2 import StoredCase, TestSpec

MAX_TRIALS = 5000
DEFAULT_PARALLEL = 4


class _Copy(NamedTuple):
    """A case, ready to be stored as a test's own."""

    user: str
    brief: pb.Case
    packed: payloads.Packed
    judged: bool
    # The kept case that it copies, if it does.
    of: str = ""


class TestIntake:
    def __init__(self, database: Database, catalog: Catalog, offerings: Offerings) -> None:
        self._database, self._catalog, self._offerings = database, catalog, offerings

    async def accept(self, caller: Caller, request: pb.StartTestRequest) -> Record:
        """The test's row, due at once. The same request id gives the same test."""
        key = derived_id("req", caller.tenant, caller.user, request.request_id) if request.request_id else None
        digest = hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()
        by_request = select(tests).where(tests.c.request_key == key)
        row = await self._database.fetch_one(by_request) if key else None
        row = row or await self._store(caller, request, {"request_key": key, "request_hash": digest})
        row = row or await self._database.fetch_one(by_request)
        if row is None or row.request_hash != digest:
            raise AlreadyExists("REQUEST_ID_REUSED", "this request_id already started a test, with a different request")
        return row

    async def _store(self, caller: Caller, request: pb.StartTestRequest, keys: dict[str, Any]) -> Record | None:
        """None if another request has just taken its request id."""
        if (request.cases or request.judge_model) and not caller.writes_agents:
            raise PermissionDenied("WRONG_ROLE", "only an author or an admin may give cases or choose the judge")
        refuse(await offload(list, _problems(request.cases, caller)))
        test = pb.Test(id=new_id("test"), state=pb.TEST_STATE_RUNNING, user=caller.user, repeats=request.repeats or 1)
        test.create_time.CopyFrom(timestamp(time.time()))  # type: ignore[arg-type]
        spec = TestSpec(parallel=request.parallel or DEFAULT_PARALLEL, role=caller.role, actor=caller.actor)
        own = await self._pin(caller, request.agent, test.agent, spec.agent)
        if request.baseline:
            await self._pin(caller, request.baseline, test.baseline, spec.baseline)
        copies = await offload(_copies, request.cases or own, caller.user)
        copies += [] if request.cases else await self._kept(caller, test.agent.name)
        if not copies:
            raise InvalidArgument("NO_CASES", f"{request.agent} has no examples, and no cases are kept for it")
        test.cases, test.trials = len(copies), len(copies) * test.repeats * (2 if request.baseline else 1)
        if test.trials > MAX_TRIALS:
            message = f"this test would make {test.trials} runs, and one test may make {MAX_TRIALS}"
            raise InvalidArgument("TEST_TOO_LARGE", message)
        if any(copy.judged for copy in copies):
            test.judge_model = await self._judge_model(caller, request.judge_model)
        values = {"id": test.id, "tenant": caller.tenant, "user_id": caller.user, "agent": test.agent.name, **keys}
        values |= {"brief": test.SerializeToString(), "spec": spec.SerializeToString(), "owner": "", "due_at": now()}

        def insert(connection: Connection) -> Record | None:
            row = connection.execute(upsert(tests).values(values).on_conflict_do_nothing().returning(tests)).first()
            if row:
                _insert_copies(connection, row, copies)
            return row

        return await self._database.transact(insert)

    async def _pin(self, caller: Caller, reference: str, side: pb.TestSide, team: RunSpec) -> list[Example]:
        """Fills in `side` and `team`, and gives the agent's own examples."""
        team.root, agents = await self._catalog.pin(caller, reference, {})
        root = agents[team.root]
        side.reference, side.name, side.version = reference, root.name, root.version
        for key, agent in agents.items():
            team.agents[key].CopyFrom(agent)
            del team.agents[key].examples[:]
        return list(root.examples)

    async def _kept(self, caller: Caller, agent: str) -> list[_Copy]:
        query = select(cases).where(visible(cases, caller), cases.c.test_id == KEPT, cases.c.agent == agent)
        rows, copies = await self._database.fetch(query.order_by(cases.c.id).limit(MAX_TRIALS + 1)), []
        for row in rows if caller.writes_agents else ():
            case, brief = await read_case(self._database, row), pb.Case.FromString(row.brief)
            copies.append(_Copy(row.user_id, brief, payloads.pack(case), bool(case.example.judge), row.id))
        return copies

    async def _judge_model(self, caller: Caller, asked: str) -> str:
        try:
            await self._offerings.models(caller, [asked or judge.ALIAS])
        except InvalidArgument as error:
            if asked:
                raise InvalidArgument(error.reason, error.message, fields={"judge_model": error.message}) from None
            return "default"
        return asked or judge.ALIAS


def _problems(examples: Sequence[Example], caller: Caller) -> Problems:
    yield from repeats("cases[{}].name", [example.name for example in examples])
    for index, example in enumerate(examples):
        yield from under(f"cases[{index}]", example_problems(example))
        if example.vars and not caller.is_admin:
            yield f"cases[{index}].vars", "only an admin's test may set vars; give `tool_results` in their place"


def brief_of(case: StoredCase) -> Example:
    brief = Example(input=case.source.request.input[:BRIEF_LENGTH])
    brief.MergeFrom(case.example)
    return brief


def _copies(examples: Sequence[Example], user: str) -> list[_Copy]:
    stored = map(from_example, examples)
    return [
        _Copy(user, pb.Case(example=brief_of(case)), payloads.pack(case), bool(case.example.judge)) for case in stored
    ]


def _insert_copies(connection: Connection, test: Record, copies: Sequence[_Copy]) -> None:
    # Locked, so that an erasure either has removed a kept case by now, or will find its copy.
    kept = select(cases.c.id).where(cases.c.id.in_([copy.of for copy in copies if copy.of]))
    present = {"", *connection.scalars(kept.with_for_update(read=True))}
    rows, seen = [], Counter[str]()
    for position, copy in enumerate(copies):
        if copy.of not in present:
            continue
        example, id = copy.brief.example, f"{test.id}/{position:04}"
        seen[known_by := example.name or example.input] += 1
        brief = pb.Case(example=Example(name=example.name, input=example.input))
        row = {"id": id, "tenant": test.tenant, "user_id": copy.user, "agent": test.agent, "test_id": test.id}
        row |= {"position": position, "key": derived_id("case", known_by, seen[known_by])}
        rows.append(row | {"brief": brief.SerializeToString(), "body": copy.packed.data})
        payloads.keep(connection, (test.tenant, copy.user), id, copy.packed)
    if rows:
        connection.execute(cases.insert(), rows)
