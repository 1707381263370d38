"""A message to a run that is working or waiting."""

import asyncio

import pytest

from runyard.v1 import memory_pb2
from tests.strategies.scenarios import last_said, speaker
from tests.support.endpoint import Reply
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import (
    apply,
    cancel,
    create,
    decide,
    finished,
    open_waits,
    pending,
    results_in,
    state,
    steer,
)


async def said_in(mesh, conversation):
    stored = await mesh.memory.GetConversation(memory_pb2.GetConversationRequest(id=conversation))
    return [part.text for turn in stored.turns for message in turn.messages for part in message.parts if part.text]


@pytest.mark.parametrize("strategy", ["tool_loop", "auto", "research"])
async def test_calls_asked_for_before_a_message_do_not_start(start_shop, provider, endpoint, strategy):
    mesh, release = await start_shop(approval="none"), asyncio.Event()
    await apply(mesh, name="loop", strategy=strategy, tools=["refund"], context={"use_memory": False})
    provider.script = [Turn(calls=[("refund", {})], hold=release)]
    run = await create(mesh, agent="loop")
    await eventually(lambda: provider.requests)
    provider.script = lambda _: Turn(status=400)
    for _ in range(2):
        await steer(mesh, run, "Stop.", request_id="r")
    release.set()
    await finished(mesh, run)
    body = provider.requests[-1]
    assert (last_said(body), str(body).count("Stop."), endpoint.received) == ("Stop.", 1, [])
    assert "did not run" in results_in(body)[0]


async def test_a_message_during_the_last_answer_gets_its_own(start_shop, provider, stores):
    mesh, release = await start_shop(stores), asyncio.Event()
    provider.script = [Turn("In English.", hold=release), "Auf Deutsch."]
    run = await create(mesh, conversation_id="c")
    await eventually(lambda: provider.requests)
    await steer(mesh, run, "In German.")
    release.set()
    assert (await finished(mesh, run)).output == "Auf Deutsch."
    assert await said_in(mesh, "c") == ["hi", "In English.", "In German.", "Auf Deutsch."]
    with refused("FAILED_PRECONDITION", "ended"):
        await steer(mesh, run, "More.")


async def test_a_message_closes_waits_but_no_unknown_outcome(start_shop, provider, endpoint):
    mesh = await start_shop(approval_when="args.ask")
    await apply(mesh, name="patient", tools=["refund", "ask_user", "sleep", "wait_for_event"])
    endpoint.script = [Reply(status=500)]
    calls = [("refund", {"ask": False}), ("refund", {"ask": True}), ("ask_user", {"question": "?"})]
    calls += [("sleep", {"seconds": 999}), ("wait_for_event", {"name": "x"}), ("locate", {})]
    provider.script = [Turn(calls=calls), "end"]
    run = await create(mesh, agent="patient", caller_tools=[{"name": "locate"}])
    await open_waits(mesh, run, 6)
    await steer(mesh, run, "Never mind.")
    [doubt] = await open_waits(mesh, run)
    await decide(mesh, doubt, "ALREADY_DONE")
    assert (await finished(mesh, run)).unknown_outcomes == 1
    done, *dropped, handed_out = results_in(provider.requests[-1])
    assert ["new message" in result for result in dropped] == [True] * 4
    assert ("confirmed" in done, "may or may not" in handed_out, len(endpoint.received)) == (True, True, 1)


async def test_a_write_under_way_ends_and_its_member_stops(start_shop, provider, endpoint):
    mesh, release = await start_shop(approval="none"), asyncio.Event()
    await apply(mesh, name="clerk", instructions="You are <clerk>.", tools=["refund"])
    await apply(mesh, name="boss", instructions="You are <boss>.", members=["clerk"])
    provider.script, endpoint.script = (
        [call("clerk", input="pay"), call("refund"), "end"],
        [Reply("receipt", hold=release)],
    )
    run = await create(mesh, agent="boss")
    await eventually(lambda: endpoint.received)
    await steer(mesh, run, "Stop.")
    release.set()
    assert (await finished(mesh, run)).output == "end"
    body = provider.requests[-1]
    assert (speaker(body), last_said(body), "receipt" in results_in(body)[0]) == ("boss", "Stop.", True)


@pytest.mark.parametrize("how", ["no step left", "cancelled", "cancelled in the queue"])
async def test_a_message_that_no_model_saw_joins_the_conversation(start_shop, provider, how):
    mesh, release = await start_shop({"limits": {"active_runs": 1}}), asyncio.Event()
    provider.script = lambda _: Turn("ok", hold=release)
    if how == "cancelled in the queue":
        await create(mesh)
    run = await create(mesh, conversation_id="c", options={"limits": {"max_steps": 1}})
    await eventually(lambda: provider.requests)
    await steer(mesh, run, "And this.")
    release.set() if how == "no step left" else await cancel(mesh, run)
    await finished(mesh, run)
    assert (await said_in(mesh, "c"))[-1] == "And this."


async def test_no_accepted_message_is_lost_to_a_run_that_is_just_ending(start_shop, provider, stores):
    mesh = await start_shop(stores)
    provider.script = lambda _: "ok"

    async def race(number):
        run, accepted = await create(mesh, conversation_id=str(number), options={"limits": {"max_steps": 2}}), []
        while len(accepted) < 90:
            [outcome] = await asyncio.gather(steer(mesh, run, f"m{len(accepted)}"), return_exceptions=True)
            if isinstance(outcome, Exception):
                assert outcome.code().name == "FAILED_PRECONDITION"
                break
            accepted.append(f"m{len(accepted)}")
        await finished(mesh, run)
        assert [text for text in await said_in(mesh, str(number)) if text[0] == "m"] == accepted

    await asyncio.gather(*map(race, range(5)))


async def test_an_owner_hears_of_a_message_without_redis(start_mesh, provider, endpoint, postgres):
    settings = provider.settings | {"database_url": postgres.new_database(), "lease_seconds": 60}
    settings |= {"tools": {"http": [endpoint.tool(approval="none")]}}
    owner, other, release = await start_mesh(**settings), await start_mesh(**settings), asyncio.Event()
    await apply(owner, name="shop", tools=["refund"])
    provider.script = [Turn(calls=[("refund", {})], hold=release), "end"]
    run = await create(owner, agent="shop")
    await eventually(lambda: provider.requests)
    await steer(other, run, "Stop.")
    release.set()
    assert ((await finished(owner, run)).output, endpoint.received) == ("end", [])


async def test_what_cannot_be_steered_says_so(start_shop, provider):
    mesh = await start_shop({"limits": {"unheard_messages": 1, "input_bytes": 50}})
    provider.script = lambda _: Turn(hold=asyncio.Event())
    await apply(mesh, name="once", strategy="single")
    await apply(mesh, name="typed", input_schema_json='{"type": "string"}')
    for name, cause in [("once", "no loop"), ("typed", "input_schema")]:
        with refused("FAILED_PRECONDITION", cause):
            await steer(mesh, await create(mesh, agent=name), "Stop.")
    run = await create(mesh)
    await eventually(lambda: len(provider.requests) == 3)
    for text, cause in [(" ", "empty"), ("x" * 51, "input_bytes")]:
        with refused("INVALID_ARGUMENT", cause):
            await steer(mesh, run, text)
    with refused("NOT_FOUND"):
        await steer(await mesh.user("bob"), run, "Stop.")
    assert state(await steer(mesh, run, "One.")) == "RUNNING"
    with refused("RESOURCE_EXHAUSTED", "unheard_messages"):
        await steer(mesh, run, "Two.")


async def test_whoever_steers_a_run_cannot_review_what_follows(start_shop, provider):
    mesh, release = await start_shop(approval="reviewer"), asyncio.Event()
    provider.script = [Turn("Hm.", hold=release), call("refund")]
    run = await create(await mesh.user("ann"), agent="shop")
    await eventually(lambda: provider.requests)
    await steer(mesh, run, "Refund me.")
    release.set()
    with refused("PERMISSION_DENIED", "steered"):
        await decide(mesh, *await pending(mesh, run))
