"""Questions, a caller's tools, timers, events and edited approvals: all kinds of the one wait."""

import asyncio
import json
import time
from datetime import UTC, datetime

import pytest

from runyard.ext import Extension, strategy
from runyard.kit.errors import from_rpc
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WaitKind
from tests.strategies.scenarios import speaker
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import (
    all_events,
    answer,
    apply,
    at_rest,
    cancel,
    create,
    decide,
    finished,
    get,
    of_kind,
    open_waits,
    pending,
    results_in,
    send_event,
    state,
)

WAITING = ["ask_user", "sleep", "wait_for_event"]
ASK = call("ask_user", question="Which?", options=["red", "blue"])
LOCATE = {"name": "locate", "input_schema_json": '{"properties": {"n": {"type": "integer"}}}'}
AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}, "who": {}}, "required": ["amount"]}


@pytest.fixture
def start_patient(start_shop):
    async def start(settings=None, **refund):
        mesh = await start_shop(settings, **refund)
        await apply(mesh, name="patient", tools=[*WAITING, "refund"])
        return mesh

    return start


def offered(body):
    return {tool["function"]["name"] for tool in body.get("tools", ())}


async def test_a_question_outlives_a_restart_and_takes_one_fitting_answer(start_patient, provider, stores):
    provider.by_turn(ASK, "end")
    mesh = await start_patient(stores)
    run = await create(mesh.acting_for("ann"), agent="patient")
    [wait] = (await at_rest(mesh, run)).waits
    assert (WaitKind.Name(wait.kind), wait.prompt) == ("WAIT_KIND_QUESTION", "Which?")
    await mesh.stop()
    mesh = await start_patient(stores)
    ann = await mesh.user("ann")
    for stranger in (
        await mesh.user("bob"),
        await mesh.user("rae", "reviewer"),
        await mesh.user("x", "admin", "other"),
    ):
        with refused("NOT_FOUND"):
            await answer(stranger, wait, "red")
    with refused("NOT_FOUND"):
        await decide(ann, wait)
    with refused("INVALID_ARGUMENT") as refusal:
        await answer(ann, wait, "green")
    assert list(from_rpc(refusal.value).fields) == ["answer_json"]
    with refused("INVALID_ARGUMENT", "JSON"):
        await ann.orchestrator.AnswerWait(api.AnswerWaitRequest(id=wait.id, answer_json="red"))
    first = await answer(ann, wait, "blue", request_id="r")
    assert await answer(ann, wait, "blue", request_id="r") == first
    for request_id in ("r", "other", ""):
        with refused("FAILED_PRECONDITION", "ann"):
            await answer(ann, wait, "red", request_id=request_id)
    assert ((await at_rest(ann, run)).output, results_in(provider.requests[-1])) == ("end", ["blue"])


async def test_only_one_of_many_answers_at_once_wins(start_patient, provider, stores):
    provider.by_turn(call("ask_user", question="Who?"), "end")
    mesh = await start_patient(stores)
    run = await create(mesh, agent="patient")
    [wait] = await open_waits(mesh, run)
    tried = await asyncio.gather(*(answer(mesh, wait, str(n)) for n in range(8)), return_exceptions=True)
    [winner] = [each for each in tried if isinstance(each, pb.Wait)]
    await finished(mesh, run)
    assert results_in(provider.requests[-1]) == [json.loads(winner.answer_json)]


async def test_waiting_tools_belong_only_to_agents_that_name_them(start_patient, provider):
    mesh = await start_patient()
    await apply(mesh, name="greedy", tools=["*"])
    provider.script = lambda _: "ok"
    for name in ("assistant", "greedy", "patient"):
        await mesh.run(agent=name)
    assert [offered(body) & set(WAITING) for body in provider.requests] == [set(), set(), set(WAITING)]


async def test_an_operators_tool_keeps_its_name(start_mesh, provider, endpoint):
    mesh = await start_mesh(**provider.settings, tools={"http": [endpoint.tool("sleep", effect="read")]})
    await apply(mesh, name="patient", tools=WAITING)
    provider.script = [call("sleep", hours=8), "end"]
    await mesh.run(agent="patient")
    assert endpoint.arguments == [{"hours": 8}]


@pytest.mark.parametrize(
    ("turn", "heard", "unknown"),
    [
        (ASK, "There is no answer. It expired", 0),
        (call("wait_for_event", name="paid"), '"timed_out":true', 0),
        (call("locate"), "may or may not", 1),
    ],
)
async def test_the_model_hears_that_a_deadline_has_passed(start_patient, provider, turn, heard, unknown):
    mesh = await start_patient({"limits": {"approval_seconds": 0.2}})
    provider.script = [turn, "end"]
    run = await mesh.run(agent="patient", caller_tools=[LOCATE])
    assert (heard in results_in(provider.requests[-1])[0], run.unknown_outcomes) == (True, unknown)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "either seconds or until"),
        ({"seconds": -1}, "minimum"),
        ({"seconds": 1e300}, "limits.wait_seconds"),
        ({"until": "2031-01-01T09:00"}, "offset"),
        ({"until": "soon"}, "soon"),
    ],
)
async def test_a_sleep_that_makes_no_sense_goes_back_to_the_model(start_patient, provider, arguments, problem):
    mesh = await start_patient()
    provider.script = [call("sleep", **arguments), "end"]
    await mesh.run(agent="patient")
    assert problem in results_in(provider.requests[-1])[0]


async def test_a_sleep_holds_no_task_is_not_the_runs_time_and_does_not_end_a_wait_for_the_run(start_patient, provider):
    mesh = await start_patient()
    until = time.time() + 1.5
    provider.script = [call("sleep", until=datetime.fromtimestamp(until, UTC).isoformat()), "end"]
    run = await create(mesh, agent="patient")
    waiting = asyncio.create_task(at_rest(mesh, run))
    [timer] = await open_waits(mesh, run)
    with refused("FAILED_PRECONDITION", "timer"):
        await answer(mesh, timer, None)
    run = await waiting
    assert (run.output, run.end_time.ToMilliseconds() / 1000 >= until - 0.001) == ("end", True)
    assert run.active_time.ToNanoseconds() < run.end_time.ToNanoseconds() - run.create_time.ToNanoseconds() - 1e8


async def test_a_wait_ends_while_another_branch_works(start_patient, provider, endpoint):
    mesh, release = await start_patient(approval="none"), asyncio.Event()
    endpoint.script = [Reply(hold=release)]
    provider.script = [Turn(calls=[("refund", {}), ("sleep", {"seconds": 0.1}), *ASK.calls]), "end"]
    run = await create(mesh, agent="patient")

    async def only_the_question():
        return [wait.name for wait in (await get(mesh, run)).waits] == ["ask_user"]

    await eventually(only_the_question)
    await answer(mesh, (await get(mesh, run)).waits[0], "red")
    release.set()
    assert (await finished(mesh, run)).output == "end"


async def test_events_are_each_heard_once_in_order_however_early_they_come(start_patient, provider, stores):
    mesh, release = await start_patient({**stores, "limits": {"unheard_messages": 3}}), asyncio.Event()
    paid = call("wait_for_event", name="paid")
    provider.script = [Turn(calls=paid.calls, hold=release), paid, paid, "end"]
    run = await create(mesh, agent="patient")
    for request_id, name, data in [("a", "paid", 1), ("a", "paid", 1), ("b", "other", 0), ("c", "paid", 2)]:
        await send_event(mesh, run, name, data, request_id=request_id)
    with refused("RESOURCE_EXHAUSTED", "unheard_messages"):
        await send_event(mesh, run, "paid")
    with refused("ALREADY_EXISTS"):
        await send_event(mesh, run, "paid", 9, request_id="a")
    with refused("NOT_FOUND"):
        await send_event(await mesh.user("bob"), run, "paid")
    release.set()
    [wait] = (await at_rest(mesh, run)).waits
    assert (wait.name, len(provider.requests)) == ("paid", 3)
    await send_event(mesh, run, "paid", {"n": 3}, request_id="d")
    await finished(mesh, run)
    assert [json.loads(result)["data"] for result in results_in(provider.requests[-1])] == [1, 2, {"n": 3}]
    await send_event(mesh, run, "paid", {"n": 3}, request_id="d")
    with refused("FAILED_PRECONDITION", "ended"):
        await send_event(mesh, run, "paid")


async def test_a_callers_tools_are_checked_handed_out_and_kept_from_members(start_patient, provider):
    mesh = await start_patient()
    await apply(mesh, name="helper", instructions="You are <helper>.")
    await apply(mesh, name="lead", members=["helper"], tools=["calculator"])
    calls = [("locate", {"n": "x"}), ("locate", {"n": 1}), ("locate", {"n": 2}), ("helper", {"input": "hi"})]
    provider.script = [Turn(calls=calls), "helped", "end"]
    run = await create(mesh, agent="lead", caller_tools=[LOCATE])
    first, second = (await at_rest(mesh, run)).waits
    assert (first.name, first.arguments_json, first.tool_call_id.endswith("_1")) == ("locate", '{"n":1}', True)
    await answer(mesh, second, "no signal", is_error=True)
    await answer(mesh, first, {"city": "Oslo"})
    events = await all_events(mesh, run)
    bad, *results = results_in(provider.requests[-1])
    assert ("Bad arguments" in bad, results[0], "no signal" in results[1]) == (True, '{"city":"Oslo"}', True)
    assert [offered(body) for body in provider.requests if speaker(body) == "helper"] == [set()]
    assert sorted(done.is_error for done in of_kind(events, "tool_finished")) == [False, True, True]
    for name in ("calculator", "helper", "ask_user"):
        with refused("INVALID_ARGUMENT", "taken"):
            await create(mesh, agent="lead", caller_tools=[{"name": name}])
    with refused("INVALID_ARGUMENT", "JSON"):
        await create(mesh, caller_tools=[{"name": "x", "input_schema_json": '{"type": 3}'}])


async def test_a_cancelled_run_closes_its_waits(start_patient, provider):
    mesh = await start_patient()
    provider.script = [Turn(calls=[*ASK.calls, ("locate", {}), ("sleep", {"seconds": 9999})])]
    run = await create(mesh, agent="patient", caller_tools=[LOCATE])
    question, *_ = await open_waits(mesh, run, 3)
    await cancel(mesh, run)
    run = await finished(mesh, run)
    assert (state(run), run.unknown_outcomes, (await get(mesh, run)).waits) == ("CANCELLED", 1, [])
    with refused("FAILED_PRECONDITION", "ended"):
        await answer(mesh, question, "red")


async def test_waiting_for_a_run_ends_when_it_is_queued_behind_one_that_waits(start_patient, provider):
    mesh, release = await start_patient(), asyncio.Event()
    provider.script = [Turn(calls=ASK.calls, hold=release)]
    first, second = [await create(mesh, agent="patient", conversation_id="c") for _ in range(2)]
    waiting = asyncio.create_task(at_rest(mesh, second))
    await asyncio.sleep(0.1)
    assert not waiting.done()
    release.set()
    assert (state(await waiting), waiting.result().waiting_behind) == ("QUEUED", first.id)


async def test_an_edit_is_checked_bound_logged_and_told(start_patient, provider, endpoint):
    mesh = await start_patient(input_schema=AMOUNT, bind={"who": "user"})
    provider.script = [call("refund", amount=500), "end"]
    run = await create(mesh.acting_for("ann"), agent="patient")
    [card] = await pending(mesh, run)
    with refused("FAILED_PRECONDITION", "DecideApproval"):
        await answer(mesh, card, True)
    for decision, arguments in [("APPROVE", '{"amount": "lots"}'), ("APPROVE", "{"), ("SKIP", '{"amount": 1}')]:
        with refused("INVALID_ARGUMENT"):
            await decide(mesh, card, decision, arguments_json=arguments)
    edit = {"arguments_json": '{"amount": 50, "who": "eve"}', "note": "Capped.", "request_id": "r"}
    assert await decide(mesh, card, **edit) == await decide(mesh, card, **edit)
    [decided] = of_kind(await all_events(mesh, run), "approval_decided")
    logged = decided.approval.arguments_json, decided.approval.edited_arguments_json
    assert [json.loads(each)["amount"] for each in logged] == [500, 50]
    assert endpoint.arguments == [{"amount": 50, "who": "ann"}]
    [heard] = results_in(provider.requests[-1])
    assert ('"amount":50,' in heard, "Capped." in heard, heard.endswith("done")) == (True, True, True)


async def test_an_edit_never_lowers_the_approval_and_an_unknown_outcome_takes_none(start_patient, provider, endpoint):
    mesh = await start_patient(input_schema=AMOUNT, approval="reviewer", approval_when="args.amount > 100")
    ann, rae = await mesh.user("ann"), await mesh.user("rae", "reviewer")
    provider.script, endpoint.script = [call("refund", amount=500), "end"], [Reply(status=500)]
    run = await create(ann, agent="patient")
    [card] = await pending(ann, run)
    with refused("PERMISSION_DENIED"):
        await decide(ann, card, arguments_json='{"amount": 5}')
    await decide(rae, card, arguments_json='{"amount": 5}')
    [doubt] = await pending(ann, run)
    with refused("INVALID_ARGUMENT", "never gone out"):
        await decide(rae, doubt, arguments_json='{"amount": 6}')
    assert doubt.arguments_json == '{"amount":5}'


async def test_strategies_and_graphs_wait_too(start_patient):
    @strategy
    async def patient(run):
        await run.sleep("nap", 0.05)
        colour, paid = await run.gather(run.ask_user("ask", "Which?", ["red"]), run.wait_for_event("event", "paid"))
        return colour.answer_json + paid.answer_json

    mesh = await start_patient({"extensions": [Extension("test", strategies=[patient])]})
    await apply(mesh, name="coded", strategy="patient")
    nodes = [
        {"id": "nap", "tool": "sleep", "input": "{'seconds': 0.05}"},
        {"id": "paid", "tool": "wait_for_event", "input": "{'name': 'paid'}"},
        {"id": "ask", "tool": "ask_user", "input": "{'question': 'Got ' + string(output.data) + '?'}"},
    ]
    edges = [{"from": "nap", "to": "paid"}, {"from": "paid", "to": "ask", "when": "!output.timed_out"}]
    await apply(mesh, name="drawn", strategy="graph", tools=WAITING, graph={"nodes": nodes, "edges": edges})
    for name, prompt, output in [("coded", "Which?", '"red"7'), ("drawn", "Got 7?", "red")]:
        run = await create(mesh, agent=name)
        await send_event(mesh, run, "paid", 7)
        [wait] = (await at_rest(mesh, run)).waits
        await answer(mesh, wait, "red")
        assert (wait.prompt, (await finished(mesh, run)).output) == (prompt, output)
        replay = await mesh.orchestrator.ReplayRun(api.ReplayRunRequest(id=run.id))
        assert (await at_rest(mesh, replay)).output == output


async def test_the_webhook_announces_waits_that_need_somebody(start_patient, provider):
    async with ToolEndpoint() as receiver:
        mesh = await start_patient({"webhooks": [{"url": receiver.url, "secret": "a secret"}]})
        provider.script = [call("sleep", seconds=0.05), ASK, "end"]
        run = await create(mesh, agent="patient")
        await answer(mesh, *(await at_rest(mesh, run)).waits, "red")
        await eventually(lambda: len(receiver.received) == 2)
    bodies = {body["type"]: body["data"] for body in receiver.arguments}
    assert (bodies["wait.pending"]["wait"]["prompt"], bodies["run.finished"]["run"]["output"]) == ("Which?", "end")
