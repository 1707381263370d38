"""A provider that is down or rate limited is sat out, within the run's time limit."""

import asyncio

import pytest
from aiohttp import web
from pydantic_ai import Agent

from runyard.ext import Extension
from runyard.ext.pydantic_ai import durable
from runyard.orchestrator.engine import held
from runyard.router import breakers
from runyard.v1 import memory_pb2
from tests.runs.test_writes import team
from tests.strategies.scenarios import agent, by_agent, speaker
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import eventually
from tests.support.provider import Turn, call, steps_taken
from tests.support.runs import (
    all_events,
    apply,
    cancel,
    create,
    decide,
    finished,
    get,
    has_no_gaps,
    kind,
    of_kind,
    pending,
    results_in,
    state,
    steer,
    until,
    watch,
)

DOWN = Turn("melting", status=503)


@pytest.fixture
def delays(monkeypatch):
    """Sets how long each delay is. Any delay parks a run."""

    def last(seconds):
        monkeypatch.setattr(held, "time_to_retry", lambda *_: seconds)

    monkeypatch.setattr(held, "PARK_DELAY_SECONDS", 0)
    monkeypatch.setattr(breakers, "SHORTEST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(breakers, "LONGEST_PAUSE_SECONDS", 0.001)
    last(0.1)
    return last


@pytest.fixture
async def embeddings():
    async with ScriptedEmbeddings() as scripted:
        yield scripted


async def parked(mesh, run):
    async def check():
        now = await get(mesh, run)
        return state(now) == "QUEUED" and now.HasField("delay") and now

    return await eventually(check)


async def test_a_run_sits_out_trouble_before_and_after_its_write(start_shop, provider, endpoint, delays):
    mesh = await start_shop(approval="none")
    provider.script = [Turn(status=429), call("refund"), Turn("Ref", sever=True), "Refunded."]

    events = await mesh.events(agent="shop", options={"limits": {"max_total_tokens": 100_000}})

    run = events[-1].run_finished.run
    assert (run.output, run.failovers, run.takeovers, run.HasField("delay")) == ("Refunded.", 0, 0, False)
    causes = [delay.cause.reason for delay in of_kind(events, "run_delayed")]
    assert (causes, len(endpoint.received)) == (["PROVIDER_RATE_LIMITED", "PROVIDER_UNAVAILABLE"], 1)
    each_try = ["model_started", "model_failed", "run_delayed", "model_started"]
    assert [kind(event) for event in events if event.sequence and event.step == events[2].step][:4] == each_try
    assert not {"run_waiting", "run_resumed"} & set(map(kind, events))
    assert has_no_gaps(events)
    assert run.usage.output_tokens == 5 + 1 + 5


async def test_a_delayed_run_is_queued_says_why_and_takes_a_message_or_a_cancellation(start_mesh, provider, delays):
    mesh = await start_mesh(**provider.settings)
    delays(3600)
    provider.script = lambda body: "Heard." if "Hurry." in str(body) else DOWN
    steered, cancelled = [await create(mesh) for _ in range(2)]

    delay = (await parked(mesh, steered)).delay
    await parked(mesh, cancelled)

    assert (delay.cause.reason, delay.cause.message) == (
        "PROVIDER_UNAVAILABLE",
        "mock/model failed: melting (HTTP 503)",
    )
    assert delay.retry_time.seconds - delay.start_time.seconds == 3600
    await cancel(mesh, cancelled)
    await steer(mesh, steered, "Hurry.")
    ends = [await finished(mesh, run) for run in (steered, cancelled)]
    assert [(state(run), run.output, run.HasField("delay")) for run in ends] == [
        ("SUCCEEDED", "Heard.", False),
        ("CANCELLED", "", False),
    ]


async def test_the_delay_counts_as_the_runs_time_and_the_limit_names_it(start_mesh, provider, delays):
    mesh = await start_mesh(**provider.settings)
    delays(3600)
    provider.script = lambda _: DOWN

    run = await mesh.run(options={"limits": {"timeout": {"seconds": 2}}})

    assert (run.error.reason, run.active_time.seconds >= 2) == ("TIME_LIMIT", True)
    assert run.error.message.endswith("held up by PROVIDER_UNAVAILABLE: mock/model failed: melting (HTTP 503)")


async def test_a_delay_outlives_a_restart_and_is_no_takeover(start_mesh, provider, delays, tmp_path):
    mesh = await start_mesh(**provider.settings, data_dir=tmp_path)
    delays(3600)
    provider.script = [DOWN, "Back."]
    await parked(mesh, run := await create(mesh))
    await mesh.stop()

    mesh = await start_mesh(**provider.settings, data_dir=tmp_path)
    await steer(mesh, run, "Go on.")

    run = await finished(mesh, run)
    assert (run.output, run.takeovers) == ("Back.", 0)


async def test_a_delayed_branch_beside_an_approval_is_not_waiting(start_shop, provider, endpoint, delays):
    mesh = await start_shop()
    await team(mesh, agent("payer", tools=["refund"]), agent("slow"))
    await team(mesh, agent("both", strategy="parallel", members=["payer", "slow"]))
    delays(3600)
    provider.script = by_agent(payer=[call("refund"), "paid"], slow=lambda _: "late" if endpoint.received else DOWN)
    run = await create(mesh, agent="both")
    [approval] = await pending(mesh, run)
    assert len((await parked(mesh, run)).waits) == 1

    delays(0.1)
    await decide(mesh, approval)

    events = await all_events(mesh, run)
    assert {member.output for member in of_kind(events, "member_finished")} == {"paid", "late"}
    assert (len(endpoint.received), of_kind(events, "run_waiting")) == (1, [])


async def test_a_branch_that_fails_for_good_ends_the_delay_beside_it(start_mesh, provider, delays):
    mesh, release = await start_mesh(**provider.settings), asyncio.Event()
    await team(mesh, agent("slow"), agent("broken"), agent("both", strategy="parallel", members=["slow", "broken"]))
    delays(3600)

    async def script(body):
        return Turn(status=400) if speaker(body) == "broken" and await release.wait() else Turn(status=500)

    provider.script = script
    run = await create(mesh, agent="both")
    await until(watch(mesh, run), "run_delayed")
    assert (await get(mesh, run)).delay.cause.reason == "PROVIDER_UNAVAILABLE"
    release.set()
    assert (await finished(mesh, run)).error.reason == "MODEL_REJECTED_REQUEST"


async def test_every_fallback_may_be_down_and_only_a_change_of_model_is_a_failover(start_mesh, provider, delays):
    mesh = await start_mesh(**provider.settings | {"models": {"default": ["mock/a", "mock/b"]}})
    provider.script = [DOWN, Turn(status=529), "ok"]
    run = await mesh.run()
    assert (run.output, run.model, run.failovers) == ("ok", "mock/a", 1)


async def test_an_answer_that_keeps_breaking_off_is_paid_for_ever_more_rarely(start_mesh, provider, monkeypatch):
    mesh, waits = await start_mesh(**provider.settings), []
    monkeypatch.setattr(held, "time_to_retry", lambda trouble, _: waits.append(trouble.retry_after) or 0)
    provider.script = [*[Turn("A long", sever=True)] * 6, "ok"]
    assert (await mesh.run()).output == "ok"
    assert (max(waits[:2]) < 1, waits[2:]) == (True, [2, 4, 8, 16])


async def test_what_waiting_cannot_cure_fails_at_once(start_mesh, provider):
    mesh = await start_mesh(**provider.settings)
    for status in (400, 501, 404, 401, 402):
        provider.script = [Turn(status=status)]
        events = await mesh.events()
        assert (state(events[-1].run_finished.run), of_kind(events, "run_delayed")) == ("FAILED", [])
        assert not provider.script


async def test_with_model_retries_set_a_run_fails_after_that_many(start_mesh, provider):
    mesh = await start_mesh(**provider.settings, model_retries=1)
    provider.script = lambda _: DOWN
    assert ((await mesh.run()).error.reason, len(provider.received)) == ("PROVIDER_UNAVAILABLE", 2)


async def test_a_summary_and_a_pydantic_ai_agent_sit_it_out(start_mesh, provider, delays):
    bundle = durable(Agent(), name="adapted", context={"history_window": 2})
    mesh = await start_mesh(**provider.settings, extensions=[Extension("test", agents=[bundle])])
    provider.script = ["One.", "Two.", DOWN, "The summary.", DOWN, "Three."]
    for _ in range(3):
        events = await mesh.events(agent="adapted", conversation_id="long")
    assert [each.summary for each in of_kind(events, "context_compacted")] == ["The summary."]
    assert (events[-1].run_finished.run.output, len(of_kind(events, "run_delayed"))) == ("Three.", 2)


@pytest.mark.parametrize("definition", [{"context": {"use_memory": True}}, {"tools": ["memory_search"]}])
async def test_a_hosted_embedding_model_is_sat_out(start_mesh, provider, embeddings, delays, definition):
    mesh = await start_mesh(**embeddings.settings(**provider.settings))
    await apply(mesh, name="recaller", **definition)
    await mesh.memory.SaveMemory(memory_pb2.SaveMemoryRequest(text="The bike is green."))

    async def refuse(_):
        return web.Response(status=503)

    def script(body):
        return call("memory_search", query="bike") if body.get("tools") and not steps_taken(body) else "ok"

    embeddings.intercept, provider.script = refuse, script
    run = await create(mesh, "My bike?", agent="recaller")
    delay = (await until(watch(mesh, run), "run_delayed"))[-1].run_delayed
    embeddings.intercept = None

    assert "the embedding model vectors/words failed" in delay.cause.message
    assert (await finished(mesh, run)).output == "ok"
    assert "green" in str(provider.requests[-1])
    assert len(results_in(provider.requests[-1])) == len(definition.get("tools", ()))
