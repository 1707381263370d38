"""Prices, allowances, quotas and usage totals."""

import asyncio
from contextlib import suppress
from functools import partial

import grpc
import pytest

from runyard.router import holds, quotas
from runyard.router.prices import look_up
from runyard.v1.message_pb2 import ModelSettings, ToolDefinition, Usage
from runyard.v1.router_pb2 import (
    STOP_REASON_ALLOWANCE,
    STOP_REASON_LENGTH,
    Allowance,
    EraseUsageRequest,
    GetUsageRequest,
)
from tests.router import apis
from tests.router.apis import chat, messages, sse
from tests.router.calls import generate, request_for, user
from tests.support.mesh import eventually, refused
from tests.support.processes import Server
from tests.support.provider import Turn
from tests.support.servers import Postgres

AUTH = {"admin_key": "k" * 32, "mesh_secret": "s" * 32}
# At the scripted provider's prices, such a call holds just over a cent.
CENT = {"settings": ModelSettings(max_output_tokens=1000)}


async def usage_of(stubs, **request):
    return await stubs.router.GetUsage(GetUsageRequest(**request))


async def totals_of(stubs):
    return (await usage_of(stubs)).totals


async def open_stream(stubs, **fields):
    """A call that has sent its first text."""
    stream = stubs.router.Generate(request_for(**fields))
    while not (await stream.read()).text:
        pass
    return stream


async def test_cached_tokens_are_priced_once(start_mesh, stores, rig):
    server, price = rig[1], {"input": 3, "output": 15, "cache_write": 3.75, "cache_read": 0.3}
    prices = {"anthropic/m": price, "openai-chat/m": price}
    mesh = await start_mesh("router", providers=server.providers, prices=prices, **stores)
    written = {"input_tokens": 3, "cache_creation_input_tokens": 12304}
    read = {"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 900}}
    server.replies = [sse(*messages(apis.text_block("a"), usage=written, output_tokens=550)), chat(usage=read)]

    first, second = [(await generate(mesh, model)).completion.usage for model in prices]

    assert (first.input_tokens, first.cost_usd) == (12307, pytest.approx(0.054399))
    assert (second.input_tokens, second.cost_usd) == (1000, pytest.approx(0.00072))
    assert [total.usage for total in (await usage_of(mesh)).totals] == [second, first]


@pytest.mark.parametrize("model", ["gpt-6.2-sol", "claude-sonnet-5-6", "claude-haiku-5-5"])
@pytest.mark.parametrize("input_tokens", [1000, 272_000, 272_001, 900_000])
def test_listed_prices_match_the_library_in_every_tier(model, input_tokens):
    import genai_prices

    counts = {"input_tokens": input_tokens, "output_tokens": 70, "cache_read_tokens": 300, "cache_write_tokens": 200}
    tariff, window = look_up(model, "proxy", "http://127.0.0.1/v1")
    expected = genai_prices.calc_price(genai_prices.Usage(**counts), model).total_price
    assert tariff.cost(Usage(**counts)) == pytest.approx(float(expected))
    assert window >= 1_000_000


async def test_an_allowance_caps_the_output_or_refuses_the_call(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings)
    provider.script = lambda body: Turn("cut", finish="length")
    fields = {"messages": [user("字" * 100)]}
    bound = (await mesh.router.EstimateCall(request_for(**fields))).input_tokens
    assert 300 < bound < 350

    for allowance in (Allowance(tokens=bound + 50), Allowance(cost_usd=bound * 2e-6 + 50e-5)):
        assert (await generate(mesh, allowance=allowance, **fields)).completion.stop_reason == STOP_REASON_ALLOWANCE
        assert provider.requests[-1]["max_tokens"] == 50
    for allowance in (Allowance(tokens=bound), Allowance(tokens=0), Allowance(cost_usd=0)):
        outcome = await generate(mesh, allowance=allowance, **fields)
        assert (outcome.error.reason, outcome.events) == ("ALLOWANCE_EXCEEDED", [])
    assert (await generate(mesh, "mock/unpriced", allowance=Allowance(cost_usd=1))).error.reason == "MODEL_NOT_PRICED"

    provider.script = [Turn(calls=[("f", '{"a')], finish="length")]
    outcome = await generate(mesh, allowance=Allowance(tokens=100))
    assert (outcome.completion.stop_reason, outcome.calls) == (STOP_REASON_ALLOWANCE, [])


@pytest.mark.parametrize("cap", [0, 5, 777])
async def test_an_estimate_is_just_enough_for_each_model(start_mesh, provider, cap):
    prices = {
        "mock/cheap": {"input": 0.1, "output": 0.3},
        "mock/dear": {"input": 3.3, "output": 17, "cache_write": 4.1},
    }
    mesh = await start_mesh("router", **provider.settings | {"prices": prices})
    provider.script = lambda body: Turn("cut", finish="length")
    fields = {"tools": [ToolDefinition(name="f")], "settings": ModelSettings(max_output_tokens=cap)}

    most = await mesh.router.EstimateCall(request_for(*prices, **fields))

    assert not provider.received
    allowance = Allowance(tokens=most.input_tokens + most.output_tokens, cost_usd=most.cost_usd)
    for model in prices:
        outcome = await generate(mesh, model, allowance=allowance, **fields)
        assert outcome.completion.stop_reason == STOP_REASON_LENGTH
        assert provider.requests[-1]["max_tokens"] == (cap or 8192)


async def test_a_failed_attempt_uses_up_allowance_but_counts_as_no_further_call(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings, quotas={"daily_model_calls_per_user": 1})
    provider.script = [Turn("x" * 300, sever=True), "ok"]

    outcome = await generate(mesh, "mock/a", "mock/b", allowance=Allowance(tokens=500))

    lost = outcome.of("attempt_failed")[0].usage
    assert (outcome.text, lost.output_tokens, lost.estimated) == ("ok", 100, True)
    first, second = (body["max_tokens"] for body in provider.requests)
    assert first - second == lost.input_tokens + lost.output_tokens
    assert sum(total.calls for total in (await usage_of(mesh)).totals) == 1


async def replicas(start_mesh, stores, **settings):
    """Two on PostgreSQL. SQLite has room for one."""
    return [await start_mesh("router", auth=AUTH, **stores, **settings) for _ in range(2 if stores else 1)]


async def test_parallel_calls_cannot_overrun_a_call_quota(start_mesh, stores, provider):
    limits = {"daily_model_calls_per_user": 3, "daily_model_calls_per_tenant": 5}
    meshes = await replicas(start_mesh, stores, **provider.settings, quotas=limits)
    provider.script = lambda body: "ok"

    async def passed(name, tenant="default"):
        callers = [meshes[n % len(meshes)].peer(name, tenant=tenant) for n in range(12)]
        errors = [outcome.error for outcome in await asyncio.gather(*map(generate, callers))]
        assert all(e.reason == "QUOTA_EXCEEDED" and 0 < e.retry_after <= 86400 for e in errors if e)
        return errors.count(None)

    assert [await passed("ann"), await passed("bob"), await passed("ann", "other")] == [3, 2, 3]
    assert len(provider.received) == 8
    standing = {quota.name: quota.used for quota in (await usage_of(meshes[0].peer("bob"))).quotas}
    assert standing == {"daily_model_calls_per_user": 2, "daily_model_calls_per_tenant": 5}


async def test_parallel_calls_cannot_overrun_a_spend_quota(start_mesh, stores, provider, monkeypatch):
    monkeypatch.setattr(quotas, "WAIT_SECONDS", 60)
    meshes = await replicas(start_mesh, stores, **provider.settings, quotas={"daily_cost_usd_per_tenant": 0.035})
    provider.script = lambda body: Turn("ok", output_tokens=body["max_tokens"], finish="length")

    outcomes = await asyncio.gather(*(generate(meshes[n % len(meshes)], **CENT) for n in range(10)))

    assert [outcome.error and outcome.error.reason for outcome in outcomes].count("QUOTA_EXCEEDED") == 7
    assert 0.034 < (await usage_of(meshes[0])).quotas[0].used <= 0.035
    assert (await generate(meshes[0], "mock/unpriced")).error.reason == "MODEL_NOT_PRICED"


async def test_a_caller_that_leaves_is_charged_an_estimate_and_frees_its_hold(
    start_mesh, stores, provider, monkeypatch
):
    monkeypatch.setattr(quotas, "WAIT_SECONDS", 0.01)
    mesh = await start_mesh("router", **provider.settings, **stores, quotas={"daily_cost_usd_per_user": 0.015})
    provider.script = [Turn("x" * 30, hold=asyncio.Event()), Turn(status=400), "ok"]
    stream = await open_stream(mesh, **CENT)
    assert "in progress" in (await generate(mesh, **CENT)).error.message

    stream.cancel()

    (total,) = await eventually(partial(totals_of, mesh))
    assert (total.calls, total.usage.output_tokens, total.usage.estimated) == (1, 10, True)
    assert (await generate(mesh, **CENT)).error.reason == "MODEL_REJECTED_REQUEST"
    assert (await usage_of(mesh)).quotas[0].used == pytest.approx(total.usage.cost_usd)
    assert (await generate(mesh, **CENT)).text == "ok"


async def test_a_crashed_call_is_charged_what_it_was_seen_to_spend_and_frees_the_rest(
    tmp_path, start_mesh, stores, provider
):
    limits = {"daily_cost_usd_per_user": 0.015, "daily_model_calls_per_user": 2}
    settings = provider.settings | stores | {"auth": AUTH, "quotas": limits, "lease_seconds": 0.5}
    provider.script = [Turn("x", hold=asyncio.Event()), "ok"]
    async with Server(tmp_path, "router", **settings) as server:
        stream = await open_stream(server.stubs, **CENT)
        server.kill()
        stream.cancel()

    mesh = await start_mesh("router", **settings)

    (lost,) = await eventually(partial(totals_of, mesh))
    assert (lost.calls, lost.usage.estimated) == (1, True)
    assert lost.usage.cost_usd == pytest.approx(lost.usage.input_tokens * 2e-6 + lost.usage.output_tokens * 10e-6)
    assert lost.usage.input_tokens > 0 and lost.usage.output_tokens <= 1
    assert [quota.used for quota in (await usage_of(mesh)).quotas] == [1, lost.usage.cost_usd]
    assert (await generate(mesh, **CENT)).text == "ok"
    assert "daily_model_calls_per_user" in (await generate(mesh, **CENT)).error.message


async def test_a_call_that_was_taken_for_lost_is_still_charged_exactly(start_mesh, stores, provider, monkeypatch):
    monkeypatch.setattr(holds.Holds, "keep", lambda *_: None)
    limits = {"daily_model_calls_per_user": 2}
    mesh = await start_mesh("router", **provider.settings, **stores, quotas=limits, lease_seconds=0.1)
    provider.script = [Turn("ok", hold=(release := asyncio.Event()))]
    stream = await open_stream(mesh)
    await eventually(partial(totals_of, mesh))

    release.set()

    real, (total,) = (await stream.read()).completion.usage, await totals_of(mesh)
    assert (total.calls, total.usage.input_tokens, total.usage.output_tokens) == (1, 10, 5)
    assert total.usage.cost_usd == pytest.approx(real.cost_usd)


async def test_totals_are_scoped_paged_and_erased(start_mesh, stores, provider):
    mesh = await start_mesh("router", **provider.settings, **stores)
    provider.script = lambda body: "ok"
    ann, admin = mesh.peer("ann"), mesh.peer("boss", "admin")
    for caller, agent in [
        (ann, "a"),
        (ann, "a"),
        (ann, "b"),
        (mesh.peer("bob"), "a"),
        (mesh.peer("ann", tenant="t"), "a"),
    ]:
        await generate(caller, agent=agent)

    async def rows(caller, **request):
        return [(t.user, t.agent, t.calls, t.usage.input_tokens) for t in (await usage_of(caller, **request)).totals]

    assert await rows(ann) == await rows(admin, user="ann") == [("ann", "b", 1, 10), ("ann", "a", 2, 20)]
    assert await rows(admin, page_token=(await usage_of(admin, page_size=1)).next_page_token) == await rows(ann)
    assert await rows(admin, last_day="0001-01-01") == []
    with refused("NOT_FOUND"):
        await rows(ann, user="bob")
    with refused("INVALID_ARGUMENT", "first_day"):
        await rows(ann, first_day="yesterday")

    for name in ("ann", "bob", "bob"):
        await admin.router.EraseUsage(EraseUsageRequest(user=name))
    assert await rows(admin) == [("", "b", 1, 10), ("", "a", 3, 30)]
    assert await rows(mesh.peer("ann", tenant="t")) == [("ann", "a", 1, 10)]


async def test_usage_that_another_router_has_yet_to_write_is_erased_too(start_mesh, cluster, provider):
    caller, eraser = [await start_mesh("router", **provider.settings, **cluster) for _ in range(2)]
    provider.script = ["ok"]
    await generate(caller.peer("ann"))

    await eraser.peer("boss", "admin").router.EraseUsage(EraseUsageRequest(user="ann"))

    assert [(total.user, total.calls) for total in await totals_of(caller.peer("boss", "admin"))] == [("", 1)]


async def test_a_long_call_keeps_its_hold(start_mesh, stores, provider):
    limits = {"daily_cost_usd_per_user": 1}
    mesh = await start_mesh("router", **provider.settings, **stores, quotas=limits, lease_seconds=0.1)
    provider.script = [Turn("x", hold=asyncio.Event())]
    stream = await open_stream(mesh, **CENT)
    await asyncio.sleep(0.3)  # Past the hold's first expiry. Only a renewal can bring it back.

    async def held():
        return (await usage_of(mesh)).quotas[0].used > 0.01

    assert await eventually(held)
    stream.cancel()


async def test_an_answer_outlives_a_database_outage_and_is_charged_after_it(start_mesh, provider):
    with Postgres() as postgres:
        limits = {"daily_model_calls_per_user": 5}
        mesh = await start_mesh(
            "router", **provider.settings, database_url=postgres.new_database(), auth=AUTH, quotas=limits
        )
        provider.script = [Turn("ok", hold=(release := asyncio.Event()))]
        stream = await open_stream(mesh.peer())
        await asyncio.to_thread(postgres.stop)
        release.set()
        assert (await stream.read()).completion.usage.output_tokens == 5
        await asyncio.to_thread(postgres.start)

        async def totals():
            with suppress(grpc.aio.AioRpcError):
                return (await usage_of(mesh.peer())).totals

        assert [(total.calls, total.usage.output_tokens) for total in await eventually(totals)] == [(1, 5)]
        await mesh.stop()
