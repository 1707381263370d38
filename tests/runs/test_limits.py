"""Limits on one run, and on how many there are."""

import asyncio

import pytest

from runyard.kit.errors import from_rpc
from runyard.router import quotas
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, decide, finished, get, pending, state


@pytest.mark.parametrize(
    ("limits", "reason", "model_calls"),
    [({"max_steps": 3}, "STEP_LIMIT", 3), ({"max_tool_calls": 3}, "TOOL_CALL_LIMIT", 2)],
)
async def test_steps_and_calls_are_counted_before_they_are_made(
    start_shop, provider, endpoint, limits, reason, model_calls
):
    mesh = await start_shop(effect="read")
    provider.script = lambda _: Turn(calls=[("refund", {}), ("refund", {})])
    run = await mesh.run(agent="shop", options={"limits": limits})
    assert (state(run), run.error.reason, len(provider.requests)) == ("FAILED", reason, model_calls)
    assert len(endpoint.received) <= limits.get("max_tool_calls", 6)


async def test_time_runs_out_while_working_but_not_while_waiting(start_shop, provider):
    mesh = await start_shop()
    provider.script = ["warm", call("refund"), Turn("slow", hold=asyncio.Event()), "done"]
    await mesh.run()
    options = {"limits": {"timeout": {"seconds": 2}}}
    waiting = await create(mesh, agent="shop", options=options)
    [approval] = await pending(mesh, waiting)
    assert (await mesh.run(options=options)).error.reason == "TIME_LIMIT"
    await decide(mesh, approval)
    assert (await finished(mesh, waiting)).output == "done"


@pytest.mark.parametrize(
    ("limits", "reason"), [({"max_total_tokens": 3000}, "TOKEN_LIMIT"), ({"max_cost_usd": 0.02}, "COST_LIMIT")]
)
async def test_tokens_and_cost_hold_against_a_model_that_spends_all_it_may(start_shop, provider, limits, reason):
    mesh = await start_shop()

    def greedy(body):
        cap = body.get("max_completion_tokens") or body["max_tokens"]
        return Turn(calls=[("calculator", {"expression": "1"})], input_tokens=100, output_tokens=min(cap, 600))

    provider.script = greedy
    run = await mesh.run(agent="shop", options={"limits": limits})
    assert (run.error.reason, len(provider.requests) > 1) == (reason, True)
    assert run.usage.input_tokens + run.usage.output_tokens <= limits.get("max_total_tokens", 10**9)
    assert run.usage.cost_usd <= limits.get("max_cost_usd", 1)


async def test_an_answer_cut_by_the_budget_is_not_passed_off_as_whole(start_shop, provider):
    mesh = await start_shop()
    provider.script = [Turn("The answer is", finish="length")]
    run = await mesh.run(options={"no_tools": True, "limits": {"max_total_tokens": 1000}})
    assert (run.error.reason, run.output, run.usage.output_tokens) == ("TOKEN_LIMIT", "", 5)


async def test_a_cost_limit_on_a_model_with_no_price_is_refused(start_shop):
    mesh = await start_shop()
    with refused("INVALID_ARGUMENT", "mock/free", "price"):
        await create(mesh, options={"models": ["mock/free"], "limits": {"max_cost_usd": 1}})


async def test_too_many_new_runs_are_refused_with_a_time_to_retry(start_shop, provider, stores):
    mesh = await start_shop({"limits": {"runs_per_second_per_user": 1}, **stores})
    provider.script = lambda _: "ok"
    with refused("RESOURCE_EXHAUSTED", "runs_per_second_per_user") as caught:
        await asyncio.gather(*(create(mesh) for _ in range(5)))
    assert 0 < from_rpc(caught.value).retry_after <= 1
    assert (await (await mesh.user("ann")).run()).output == "ok"


async def test_delegations_are_bounded_across_the_run(start_shop, provider):
    mesh = await start_shop({"limits": {"member_calls": 3}})
    await apply(mesh, name="relay", strategy="sequential", members=["shop"], max_rounds=50)
    provider.script = lambda _: "ok"
    assert ((await mesh.run(agent="relay")).error.reason, len(provider.requests)) == ("MEMBER_LIMIT", 3)


async def test_a_run_waits_for_money_that_other_calls_only_hold(start_shop, provider, monkeypatch):
    monkeypatch.setattr(quotas, "WAIT_SECONDS", 0)
    mesh, release = await start_shop({"quotas": {"daily_cost_usd_per_user": 0.1}}), asyncio.Event()
    provider.script = [Turn("first", hold=release), "second"]
    await create(mesh)
    await eventually(lambda: provider.requests)
    second = await create(mesh)
    await asyncio.sleep(0.5)
    assert (state(await get(mesh, second)), len(provider.requests)) == ("RUNNING", 1)
    release.set()
    assert (await finished(mesh, second)).output == "second"
