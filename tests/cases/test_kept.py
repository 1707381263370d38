"""Cases made from runs, and who may get at them."""

import asyncio
import re

import pytest
from sqlalchemy import func, select

from runyard.kit.payloads import payload_holders
from runyard.kit.sql import open_database
from runyard.orchestrator.cases.tables import cases, trials
from runyard.v1 import admin_pb2, agents_pb2, retrieval_pb2
from runyard.v1 import cases_pb2 as pb
from runyard.v1 import orchestrator_pb2 as api
from tests.support.cases import ended, keep, results, start, tried
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call, steps_taken
from tests.support.runs import apply, create, decide, finished, pending, results_in


def model(body):
    if "Refund" not in str(body["messages"][-1 - 2 * steps_taken(body)]):
        return "Hello, SECRET Ann."
    return (
        f"{re.search('SECRET ...', str(body))[0]}: {results_in(body)[-1]}"
        if steps_taken(body)
        else call("refund", amount=5)
    )


@pytest.fixture
async def refunded(rig, admin, member):
    """A member's run, in its conversation's second turn, that made a write."""
    rig.provider.script, rig.endpoint.script = model, ["Refund 77 is on its way."]
    await apply(admin, name="desk", tools=["refund"])
    await member.run("I am Ann. " * 500, agent="desk", conversation_id="chat")
    run = await create(member, "Refund me.", agent="desk", conversation_id="chat")
    with refused("FAILED_PRECONDITION", "ended"):
        await keep(admin, run)
    await decide(member, *await pending(member, run))
    return await finished(member, run)


async def test_a_run_becomes_a_case_that_its_export_matches(rig, admin, refunded):
    await keep(admin, refunded, contains=["wrong"])
    case = await keep(admin, refunded, name="refund", contains=["SECRET Ann: Refund 77"])
    assert (await admin.cases.ListCases(pb.ListCasesRequest(agent="desk"))).cases == [case]
    example = (await admin.cases.GetCase(pb.GetCaseRequest(id=case.id))).example
    assert (example.input, example.history[1].assistant) == ("Refund me.", "Hello, SECRET Ann.")
    first = rig.provider.requests[-2:]
    for given in ([], [example]):
        assert (await tried(admin, cases=given))[0].verdict == "1 passed, 0 failed"
        assert [body["messages"][1:] for body in rig.provider.requests[-2:]] == [body["messages"][1:] for body in first]
    assert len(rig.endpoint.received) == 1

    await admin.cases.DeleteCase(pb.DeleteCaseRequest(id=case.id))
    with refused("INVALID_ARGUMENT", "no cases"):
        await start(admin)


async def test_erasure_reaches_cases_and_tests_even_in_flight(rig, admin, tenant):
    ann = admin.acting_for("ann")
    await apply(admin, name="desk", instructions="yes", examples=[{"input": "hi"}])
    run = await ann.run("SECRET " * 1000, agent="desk")
    replay = await finished(admin, await admin.orchestrator.ReplayRun(api.ReplayRunRequest(id=run.id)))
    assert [(await keep(admin, each)).user for each in (run, replay)] == ["ann", "ann"]
    (done, _), (hers, _) = await tried(admin), await tried(ann)
    rig.provider.received.clear()
    rig.provider.script = lambda body: Turn("yes", hold=asyncio.Event() if "SECRET" in str(body) else None)
    running = await start(admin, parallel=1)
    await eventually(lambda: len(rig.provider.received) == 2)

    await admin.admin.EraseUser(admin_pb2.EraseUserRequest(user="ann"))
    await ended(admin, running)
    assert not (await admin.cases.ListCases(pb.ListCasesRequest())).cases
    assert [[case.input for case in await results(admin, each)] for each in (done, running)] == [["hi"], ["hi"]]
    assert "SECRET" not in str(await admin.orchestrator.ListRuns(api.ListRunsRequest()))
    with refused("NOT_FOUND"):
        await results(admin, hers)
    async with open_database(rig.mesh.settings, may_migrate=False) as database:
        for column in (trials.c.case_id, payload_holders.c.holder):
            left = select(func.count()).where(
                column.like("test%") | column.like("case%"), column.not_in(select(cases.c.id))
            )
            assert (await database.fetch(left))[0][0] == 0


async def test_an_author_ships_agents_and_reaches_no_users_data(rig, admin, member, refunded, tenant):
    ci = await rig.mesh.user("ci", "author", tenant)
    case = await keep(admin, refunded)
    admins_test, [result] = await tried(admin)
    desk = {"name": "desk", "instructions": "new", "examples": [{"input": "hi"}]}
    trigger = {"name": "hook", "agent": "desk", "user": "max", "webhook": {}}
    await admin.agents.Apply(agents_pb2.ApplyRequest(triggers=[trigger]))
    header = {"collection": "divorce-papers", "name": "a.md"}
    await member.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(header=header, data=b"SECRET fact"))
    rig.provider.received.clear()

    await ci.agents.Apply(agents_pb2.ApplyRequest(agents=[desk], triggers=[trigger], percent=10))
    own, found = await tried(ci, baseline="desk@1")
    assert (own.state, [each.input for each in found]) == (pb.TEST_STATE_PASSED, ["hi"])
    await ci.agents.RollOutAgent(agents_pb2.RollOutAgentRequest(name="desk", finish=True))
    await ci.agents.Apply(agents_pb2.ApplyRequest(agents=[desk | {"context": {"collections": ["divorce-papers"]}}]))
    assert (await tried(ci))[1][0].trials[0].unanswered
    assert "SECRET" not in str(rig.provider.requests)

    for change in ({"user": "ci"}, {"name": "another"}, {"webhook": {"secret": "x" * 40}}):
        with refused("PERMISSION_DENIED", "trigger"):
            await ci.agents.Apply(agents_pb2.ApplyRequest(triggers=[trigger | change]))
    with refused("PERMISSION_DENIED"):
        await ci.acting_for("max").cases.ListCases(pb.ListCasesRequest())
    with refused("INVALID_ARGUMENT", "vars"):
        await start(ci, cases=[{"input": "hi", "vars": {"customer": "max"}}])
    with refused("INVALID_ARGUMENT", "vars"):
        await apply(ci, name="desk", examples=[{"input": "hi", "vars": {"customer": "max"}}])
    with refused("INVALID_ARGUMENT") as caught:
        await apply(ci, name="desk", context={"collections": ["divorce"]})
    assert "papers" not in caught.value.details()
    for attempt in (
        lambda: keep(ci, refunded),
        lambda: ci.cases.GetCase(pb.GetCaseRequest(id=case.id)),
        lambda: results(ci, own, against=admins_test.id),
        lambda: ci.orchestrator.ReplayRun(api.ReplayRunRequest(id=refunded.id)),
        lambda: ci.orchestrator.GetRun(api.GetRunRequest(id=result.trials[0].run_id)),
    ):
        with refused("NOT_FOUND"):
            await attempt()
