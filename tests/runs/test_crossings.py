"""Where two features meet: waits, steering, plans, members, replays and crashes."""

import asyncio
import time

import pytest

from runyard.ext import Extension, strategy
from runyard.ext.loop import converse
from runyard.testing.crashes import Crash, crashes
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME
from tests.runs.test_steering import said_in
from tests.runs.test_writes import team
from tests.strategies.scenarios import agent, by_agent, last_said, make_plan, speaker, step
from tests.support.mesh import eventually
from tests.support.provider import Turn, call
from tests.support.runs import (
    all_events,
    answer,
    apply,
    create,
    decide,
    finished,
    get,
    of_kind,
    open_waits,
    pending,
    results_in,
    send_event,
    steer,
    until,
    watch,
)
from tests.tool.test_questions import asking


def with_strategy(made):
    return {"extensions": [Extension("test", strategies=[made])]}


async def test_a_write_left_in_doubt_by_a_message_needs_a_person_the_next_time(start_mesh, provider, tmp_path):
    mesh, paid = await start_mesh(**provider.settings, tools=asking("old", approval="none")), tmp_path / "paid"
    await apply(mesh, name="payer", tools=["air.pay", "ask_user"])
    provider.script = lambda body: call(body["tools"][0]["function"]["name"], file=str(paid))
    run = await create(mesh, agent="payer")
    [question] = await open_waits(mesh, run)
    await steer(mesh, run, "Hurry.")

    async def another():
        return [wait for wait in (await get(mesh, run)).waits if wait.id != question.id]

    [wait] = await eventually(another)
    assert (wait.approval.kind, paid.read_text()) == (APPROVAL_KIND_UNKNOWN_OUTCOME, "paid\n")


async def test_a_write_that_asks_half_way_is_seen_to_its_end_when_a_branch_fails(start_mesh, provider, tmp_path):
    mesh, paid = await start_mesh(**provider.settings, tools=asking("old", approval="none")), tmp_path / "paid"
    await team(mesh, agent("payer", tools=["air.pay", "ask_user"]), agent("broken"))
    await team(mesh, agent("both", strategy="parallel", members=["payer", "broken"]), agent("boss", members=["both"]))
    release = asyncio.Event()

    def pay(body):
        return "paid" if results_in(body) else call(body["tools"][0]["function"]["name"], file=str(paid), insist=False)

    others = by_agent(boss=[call("both", input="pay"), "end"], payer=pay)

    async def script(body):
        return Turn(status=400) if speaker(body) == "broken" and await release.wait() else others(body)

    provider.script = script
    run = await create(mesh, agent="boss")
    await until(watch(mesh, run), "wait_opened")
    release.set()
    await finished(mesh, run)
    assert "any row" in results_in(provider.requests[-1])[0]


async def test_an_approval_given_just_as_a_branch_fails_sends_nothing(start_shop, provider, endpoint):
    failing = asyncio.Event()

    @strategy
    async def doomed(run):
        async def fails():
            # The second owner gets further than the first did.
            await (run.sleep("nap", 999) if not failing.is_set() else asyncio.sleep(0))
            raise ValueError

        await run.gather(run.member("clerk", "shop", "pay"), fails())

    mesh = await start_shop(with_strategy(doomed))
    await apply(mesh, name="doomed", strategy="doomed", members=["shop"])
    provider.by_turn(call("refund"), "end")
    run = await create(mesh, agent="doomed")
    await open_waits(mesh, run, 2)
    failing.set()
    await decide(mesh, *await pending(mesh, run))
    assert ((await finished(mesh, run)).error.reason, endpoint.received) == ("STRATEGY_ERROR", [])


async def test_the_same_task_twice_in_one_response_is_handed_over_once(start_shop, provider, endpoint):
    mesh = await start_shop(approval="none")
    await team(mesh, agent("clerk", tools=["refund"]), agent("poet"), agent("boss", members=["clerk", "poet"]))
    tasks = [("clerk", {"input": "pay"}), ("poet", {"input": "rhyme"})] * 2
    provider.script = by_agent(boss=[Turn(calls=tasks), "end"], clerk=[call("refund"), "paid"], poet=["verse"])
    await mesh.run(agent="boss")
    _, verse, twin, another_verse = results_in(provider.requests[-1])
    assert (len(endpoint.received), "only once" in twin, verse, another_verse) == (1, True, "verse", "verse")


@pytest.mark.parametrize("strategy", ["plan", "auto"])
@pytest.mark.parametrize("uses", ["refund", "shop", "ask_user"])
async def test_a_plan_that_a_message_stops_has_not_failed(start_shop, provider, strategy, uses):
    mesh = await start_shop()
    await team(mesh, agent("planner", strategy=strategy, tools=["refund", "ask_user"], members=["shop"]))
    again = make_plan(step("pay", uses, **{"question": "?"} if uses == "ask_user" else {}))
    provider.script = by_agent(planner=lambda body: "end" if last_said(body) == "3" else again, others=[call("refund")])
    stream = watch(mesh, run := await create(mesh, agent="planner"))
    for message in "123":
        await until(stream, "run_waiting")
        await steer(mesh, run, message)
    assert (await finished(mesh, run)).output == "end"


async def test_a_message_stops_a_member_that_sleeps_in_a_loop(start_shop, provider):
    @strategy
    async def polls(run):
        for number in range(50):
            await run.sleep(str(number), 999)
        return "gave up"

    mesh = await start_shop(with_strategy(polls))
    await team(mesh, agent("poller", strategy="polls"), agent("boss", members=["poller"]))
    provider.script = [call("poller", input="watch"), "end"]
    run = await create(mesh, agent="boss")
    await open_waits(mesh, run)
    await steer(mesh, run, "Stop.")
    assert len(of_kind(await all_events(mesh, run), "wait_opened")) == 1
    assert "STEERED" in results_in(provider.requests[-1])[0]


async def test_what_a_stopped_member_had_been_told_reaches_its_caller(start_shop, provider):
    mesh = await start_shop()
    await team(mesh, agent("clerk", tools=["ask_user", "wait_for_event", "refund"]), agent("boss", members=["clerk"]))
    asks = Turn(calls=[("ask_user", {"question": "Where?"}), ("wait_for_event", {"name": "paid"})])
    provider.script = [call("clerk", input="pay"), asks, call("refund"), "end"]
    await send_event(mesh, run := await create(mesh, agent="boss"), "paid", 77)
    await answer(mesh, *await open_waits(mesh, run), "staging")
    await pending(mesh, run)
    await steer(mesh, run, "Only half.")
    await finished(mesh, run)
    [told] = results_in(provider.requests[-1])
    assert ("""an answer to 'Where?': "staging\"""" in told, "the event 'paid': 77" in told) == (True, True)


async def test_a_crash_after_the_turn_is_stored_does_not_reopen_the_run(start_shop, provider, stores):
    answered, release = asyncio.Event(), asyncio.Event()

    @strategy(steerable=True)
    async def lingers(run):
        output = await converse(run)
        answered.set()
        await release.wait()
        return output

    mesh = await start_shop(stores | with_strategy(lingers))
    await apply(mesh, name="lingers", strategy="lingers")
    provider.script = ["First.", "Second."]
    # The entries are the start, the context, the model's two, the message and the end.
    with crashes({"c": Crash(6, stored=False)}) as to_come:
        run = await create(mesh, agent="lingers", conversation_id="c")
        await answered.wait()
        await steer(mesh, run, "Late.")
        release.set()
        ended = await finished(mesh, run)
    assert (to_come, ended.output, await said_in(mesh, "c")) == ({}, "First.", ["hi", "First.", "Late."])


async def test_a_replay_is_given_the_messages_that_the_run_was(start_shop, provider):
    mesh = await start_shop()
    provider.script = lambda body: "end" if results_in(body) else call("refund")
    run = await create(mesh, agent="shop")
    await open_waits(mesh, run)
    await steer(mesh, run, "Never mind.")
    await finished(mesh, run)
    original = results_in(provider.requests[-1])
    await finished(mesh, await mesh.orchestrator.ReplayRun(api.ReplayRunRequest(id=run.id)))
    body = provider.requests[-1]
    assert (len(provider.requests), results_in(body), last_said(body)) == (4, original, "Never mind.")


async def test_a_wait_of_no_time_still_hears_an_event_that_came_first(start_shop, provider):
    mesh, release = await start_shop(), asyncio.Event()
    await apply(mesh, name="patient", tools=["wait_for_event"])
    provider.script = [Turn(calls=[("wait_for_event", {"name": "paid", "timeout_seconds": 0})], hold=release), "end"]
    run = await create(mesh, agent="patient")
    await send_event(mesh, run, "paid", 77)
    release.set()
    await finished(mesh, run)
    assert '"data":77' in results_in(provider.requests[-1])[0]


@pytest.mark.parametrize("last", [call("ask_user", question="Which?"), call("sleep", seconds=999)])
async def test_nobody_waits_for_what_no_model_step_is_left_to_hear(start_shop, provider, last):
    mesh = await start_shop()
    await apply(mesh, name="brief", tools=["ask_user", "sleep"], limits={"max_steps": 1})
    provider.script = [last]
    run = await create(mesh, agent="brief")
    assert (await asyncio.wait_for(finished(mesh, run), 10)).error.reason == "STEP_LIMIT"


async def test_a_sleep_is_as_long_whatever_the_databases_clock_says(start_shop, provider, cluster, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 20)
    mesh = await start_shop(cluster)
    await apply(mesh, name="patient", tools=["sleep"])
    provider.script = [call("sleep", seconds=0.5), "end"]
    assert (await asyncio.wait_for(mesh.run(agent="patient"), 10)).output == "end"
