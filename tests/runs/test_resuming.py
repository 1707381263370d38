"""Owners that stop, lose their lease, or come back to other code."""

import asyncio

import pytest
from sqlalchemy import text, update

from runyard.ext import Extension, strategy
from runyard.kit.sql import open_database
from runyard.kit.sql.sqlite import Sqlite
from runyard.orchestrator.engine.tables import runs
from runyard.v1 import memory_pb2
from runyard.v1.message_pb2 import ToolCall
from runyard.v1.orchestrator_pb2 import ListRunsRequest
from tests.support import servers
from tests.support.endpoint import Reply
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import (
    all_events,
    apply,
    cancel,
    create,
    decide,
    finished,
    get,
    has_no_gaps,
    of_kind,
    pending,
    reaches,
    shown_text,
    state,
    until,
    watch,
)

SECRETS = {"auth": {"admin_key": "root key", "mesh_secret": "mesh secret"}}


async def take_lease(mesh, run):
    """Does to the run what a rival's claim would, and lets that rival die too."""
    async with open_database(mesh.settings) as database:
        await database.execute(
            update(runs).where(runs.c.id == run.id).values(epoch=runs.c.epoch + 1, owner=None, due_at=0)
        )


async def test_shutdown_hands_a_run_over_and_its_watcher_rejoins(start_shop, provider, endpoint, stores):
    mesh = await start_shop(stores, approval="none")
    provider.script = [call("refund"), Turn("half an ans", hold=asyncio.Event()), "a whole answer"]
    run = await create(mesh, agent="shop", options={"limits": {"max_total_tokens": 3000}})
    stream = watch(mesh, run)
    before = await until(stream, "text_delta")
    await mesh.stop()

    mesh = await start_shop(stores, approval="none")
    events = before + [event async for event in watch(mesh, run, max(event.sequence for event in before))]
    assert (has_no_gaps(events), events[-1].run_finished.run.output) == (True, "a whole answer")
    assert shown_text(events) in ("", "a whole answer")
    assert [resumed.handed_over for resumed in of_kind(events, "run_resumed")] == [True]
    assert (len(endpoint.received), len(provider.requests)) == (1, 3)


async def test_another_replica_watches_live_decides_and_cancels(start_shop, provider, cluster):
    owner, other = [await start_shop(cluster) for _ in range(2)]
    release = asyncio.Event()
    provider.script = [Turn("so far", [("refund", {})], hold=release), Turn("more", hold=asyncio.Event())]
    run = await create(owner, agent="shop")
    await until(watch(owner, run), "text_delta")
    stream = watch(other, run)
    assert shown_text(await until(stream, "text_delta")) == "so far"
    release.set()
    await decide(other, *await pending(other, run))
    await until(stream, "tool_finished")
    assert shown_text(await until(stream, "text_delta")) == "more"
    await cancel(owner, run)
    assert state((await until(stream, "run_finished"))[-1].run_finished.run) == "CANCELLED"


async def test_replicas_need_no_redis_to_be_right(start_shop, provider, postgres):
    settings = {"database_url": postgres.new_database()}
    owner, other = [await start_shop(settings) for _ in range(2)]
    provider.script = [Turn("held", hold=asyncio.Event())]
    run = await create(owner)
    await eventually(lambda: provider.requests)
    await cancel(other, run)
    assert state(await finished(other, run)) == "CANCELLED"


async def test_an_owner_that_lost_its_lease_appends_nothing_and_starts_no_write(start_shop, provider, endpoint, stores):
    mesh, release = await start_shop({"lease_seconds": 60, **stores}, approval="none"), asyncio.Event()
    provider.script = [Turn(calls=[("refund", {"by": "stale"})], hold=release), call("refund", by="successor"), "end"]
    run = await create(mesh, agent="shop")
    await eventually(lambda: provider.requests)
    await take_lease(mesh, run)
    release.set()
    await eventually(
        lambda: not any("Execution" in repr(task) for task in asyncio.all_tasks()) or len(provider.requests) > 1
    )
    await mesh.stop()
    events = await all_events(await start_shop(stores, approval="none"), run)
    assert (endpoint.arguments, has_no_gaps(events)) == ([{"by": "successor"}], True)


async def test_five_takeovers_with_no_progress_fail_the_run(start_shop, provider):
    mesh = await start_shop({"lease_seconds": 2})
    provider.script = lambda _: Turn(hold=asyncio.Event())
    run = await create(mesh)
    for takeovers in range(5):
        await eventually(lambda: len(provider.requests) > takeovers)  # noqa: B023
        await take_lease(mesh, run)
    run = await finished(mesh, run)
    assert (run.error.reason, run.takeovers, len(provider.requests)) == ("NO_PROGRESS", 5, 5)


@pytest.mark.parametrize("owner", ["a dead replica", runs.c.owner], ids=["abandoned", "its claim's reply was lost"])
async def test_a_run_on_which_nobody_works_is_taken_over(start_shop, provider, stores, owner):
    mesh = await start_shop({"lease_seconds": 0.6, **stores})
    provider.script = [Turn(hold=asyncio.Event()), "again"]
    run = await create(mesh)
    await eventually(lambda: provider.requests)
    async with open_database(mesh.settings) as database:
        await database.execute(update(runs).values(epoch=runs.c.epoch + 1, owner=owner))
    run = await finished(mesh, run)
    assert (run.output, run.takeovers) == ("again", 1)


@pytest.mark.parametrize("successor_has_ended", [True, False])
async def test_a_claim_whose_reply_comes_after_a_takeover_disturbs_nobody(
    start_shop, provider, monkeypatch, successor_has_ended
):
    mesh, transact = await start_shop({"lease_seconds": 0.2}), Sqlite.transact
    reply, release = asyncio.Event(), asyncio.Event()

    async def slow_to_accept(database, work):
        result = await transact(database, work)
        if work.__qualname__.startswith("Intake."):
            await reply.wait()
        return result

    monkeypatch.setattr(Sqlite, "transact", slow_to_accept)
    provider.script = [Turn("once", hold=release)]
    streaming = asyncio.create_task(mesh.events("hi"))
    await eventually(lambda: provider.requests)
    [run] = (await mesh.orchestrator.ListRuns(ListRunsRequest())).runs
    if successor_has_ended:
        release.set()
        await finished(mesh, run)
    reply.set()
    await asyncio.sleep(0.1)
    release.set()
    run = (await asyncio.wait_for(streaming, 30))[-1].run_finished.run
    assert (run.output, run.takeovers) == ("once", 1)


async def test_a_living_replica_keeps_its_runs_without_writing_to_them(start_shop, provider, cluster):
    owner, _ = [await start_shop({"lease_seconds": 2, **cluster}) for _ in range(2)]
    provider.script = [Turn("kept", hold=(release := asyncio.Event()))]
    run = await create(owner)
    await eventually(lambda: provider.requests)
    async with open_database(owner.settings) as database:
        written_by = await database.fetch(text("SELECT xmin::text FROM runs"))
        await asyncio.sleep(3)
        assert await database.fetch(text("SELECT xmin::text FROM runs")) == written_by
    release.set()
    assert (await finished(owner, run)).takeovers == 0


@pytest.mark.parametrize("limits", [{"max_total_tokens": 6000}, {"max_cost_usd": 0.05}])
async def test_a_lost_call_is_charged_what_it_may_have_spent_and_no_more(start_shop, provider, limits):
    mesh, text = await start_shop(), "word " * 300
    provider.script = [Turn(text, hold=asyncio.Event()), "ok"]
    run = await create(mesh, options={"limits": limits, "no_tools": True})
    stream = watch(mesh, run)
    while (await until(stream, "model_spending"))[-1].model_spending.at_stake.output_tokens < 500:
        pass
    await take_lease(mesh, run)
    run = await finished(mesh, run)
    assert (run.output, run.usage.estimated) == ("ok", True)
    assert len(text) / 3 < run.usage.output_tokens < 2500
    assert run.usage.cost_usd == pytest.approx((2 * run.usage.input_tokens + 10 * run.usage.output_tokens) / 1e6)


async def test_text_is_shown_once_although_a_calls_stake_is_raised_in_its_middle(start_shop, provider):
    mesh, pieces = await start_shop(), [f"{number} {'word ' * 100}" for number in range(6)]
    provider.script = [Turn(pieces, pace=0.08)]
    events = await mesh.events(options={"limits": {"max_total_tokens": 6000}, "no_tools": True})
    assert of_kind(events, "model_spending")
    assert "".join(event.text_delta.text for event in events) == "".join(pieces)


async def test_a_crash_does_not_use_up_a_tight_budget(start_shop, provider):
    mesh = await start_shop()
    provider.script = [Turn("The", hold=asyncio.Event()), "ok"]
    run = await create(mesh, options={"limits": {"max_total_tokens": 1000}, "no_tools": True})
    await until(watch(mesh, run), "text_delta")
    await take_lease(mesh, run)
    assert (await finished(mesh, run)).output == "ok"


async def test_changed_code_may_reword_a_step_but_not_swap_it(start_mesh, provider):
    def release(first_step):
        @strategy
        async def custom(run):
            await first_step(run)
            await run.ask("go", "Go on?")
            return "done"

        return start_mesh(extensions=[Extension("test", strategies=[custom])], **provider.settings)

    async def prompt(run, words="Be brief."):
        await run.model("1/tool/0", await run.context(), instructions=words)

    provider.script = lambda _: "ok"
    mesh = await release(prompt)
    await apply(mesh, name="custom", strategy="custom", tools=["calculator"])
    waiting = [await create(mesh, agent="custom") for _ in range(2)]
    cards = [(await pending(mesh, run))[0] for run in waiting]
    ends = []
    for run, card, first_step in zip(
        waiting,
        cards,
        [lambda run: prompt(run, "Be thorough."), lambda run: run.tools("1", [ToolCall(tool="calculator")])],
        strict=True,
    ):
        await mesh.stop()
        mesh = await release(first_step)
        await decide(mesh, card)
        ends.append(await finished(mesh, run))
    assert (ends[0].output, ends[1].error.reason, len(provider.requests)) == ("done", "STEP_MISMATCH", 2)


async def test_a_run_waits_for_a_peer_and_never_answers_without_its_history(start_mesh, provider):
    address = f"127.0.0.1:{servers.free_port()}"
    mesh = await start_mesh("orchestrator", "router", "tool", peers={"memory": address}, **provider.settings, **SECRETS)
    provider.script = lambda _: "ok"
    hurried = await mesh.run("first", conversation_id="c", options={"limits": {"timeout": {"nanos": 300_000_000}}})
    patient = await create(mesh, "second", conversation_id="c")
    assert (hurried.error.reason, state(await get(mesh, patient)), provider.requests) == ("TIME_LIMIT", "RUNNING", [])

    memory = await start_mesh("memory", grpc={"listen": address}, **SECRETS)
    assert (await finished(mesh, patient)).output == "ok"
    stored = await memory.memory.GetConversation(memory_pb2.GetConversationRequest(id="c"))
    assert [turn.run_id for turn in stored.turns] == [hurried.id, patient.id]


async def test_stores_may_restart_or_be_flushed_under_a_run(start_shop, provider, endpoint):
    with servers.Postgres() as postgres, servers.Redis() as redis:
        mesh = await start_shop({"database_url": postgres.new_database(), "redis_url": redis.url})
        release = asyncio.Event()
        provider.script, endpoint.script = [call("refund"), "end"], [Reply("landed", hold=release)]
        run = await create(mesh, agent="shop")
        [card] = await pending(mesh, run)
        await reaches(mesh, run, "WAITING")
        redis.flush()
        redis.stop()
        await decide(mesh, card)
        await eventually(lambda: endpoint.received)
        watching = asyncio.create_task(all_events(mesh, run))
        await until(watch(mesh, run), "tool_started")
        await asyncio.to_thread(postgres.stop, "immediate")
        release.set()
        with refused("UNAVAILABLE", "database"):
            await create(mesh)
        await asyncio.to_thread(postgres.start)
        redis.start()
        events = await watching
        assert (events[-1].run_finished.run.output, has_no_gaps(events), len(endpoint.received)) == ("end", True, 1)
        await mesh.stop()


async def test_a_one_off_mesh_touches_only_the_run_it_is_asked_about(start_mesh, provider):
    mesh = await start_mesh(**provider.settings)
    provider.script = lambda _: Turn(hold=asyncio.Event())
    asked, left = await create(mesh, "asked"), await create(mesh, "left", conversation_id="c")
    await mesh.stop()

    provider.script = lambda _: "ok"
    mesh = await start_mesh(one_off=True, **provider.settings)
    assert ((await finished(mesh, asked)).output, state(await get(mesh, left))) == ("ok", "QUEUED")
    with refused("FAILED_PRECONDITION", left.id):
        await create(mesh, conversation_id="c")
