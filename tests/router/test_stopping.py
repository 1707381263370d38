"""What is charged, told and freed when a call does not end well."""

import asyncio
import gc
import sqlite3
from contextlib import closing
from functools import partial

import grpc
import pytest
from grpc.aio._call import UnaryStreamCall

from runyard.ext import Extension, Provider
from runyard.kit.errors import Outage, from_rpc
from runyard.router.failover import Failover
from runyard.v1.message_pb2 import Message, Part
from runyard.v1.router_pb2 import Allowance, Completion
from tests.router.calls import generate, request_for
from tests.router.test_spending import open_stream, totals_of
from tests.support.mesh import eventually
from tests.support.processes import Server
from tests.support.provider import Turn


async def test_a_router_that_stops_says_what_each_call_spent(tmp_path, start_mesh, provider):
    provider.script = [Turn("x" * 30, hold=asyncio.Event())]
    async with Server(tmp_path, "router", **provider.settings, drain_seconds=1.5) as server:
        stream = await open_stream(server.stubs)
        assert await server.terminate() == 0
        spent = (await stream.read()).attempt_failed.usage
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await stream.read()

    assert isinstance(error := from_rpc(caught.value), Outage) and error.reason == "SHUTTING_DOWN"
    assert (spent.output_tokens, spent.estimated) == (10, True)
    assert [total.usage for total in await totals_of(await start_mesh("router", **provider.settings))] == [spent]


async def test_a_crashed_call_shows_in_the_usage_with_no_quota_set(tmp_path, start_mesh, provider):
    def output_recorded():
        with closing(sqlite3.connect(tmp_path / "data" / "runyard.db")) as database:
            return database.execute("SELECT 1 FROM quota_holds WHERE output_tokens > 0").fetchall()

    provider.script = [Turn("x" * 30, hold=asyncio.Event())]
    async with Server(tmp_path, "router", **provider.settings) as server:
        stream = await open_stream(server.stubs)
        await eventually(output_recorded)
        server.kill()
        stream.cancel()

    (lost,) = await eventually(partial(totals_of, await start_mesh("router", **provider.settings)))
    assert (lost.calls, lost.usage.output_tokens, lost.usage.estimated) == (1, 10, True)
    assert lost.usage.cost_usd == pytest.approx(lost.usage.input_tokens * 2e-6 + 10 * 10e-6)


async def test_calls_that_end_as_their_holds_are_written_are_each_charged_once(start_mesh, stores, provider):
    mesh = await start_mesh("router", **provider.settings, **stores, lease_seconds=0.1)
    provider.script = [Turn("ok", pace=0.2 + n / 100) for n in range(30)]
    await asyncio.gather(*(generate(mesh) for _ in range(30)))
    await asyncio.sleep(0.4)  # A hold that was left behind would expire, and be charged.
    assert [(total.calls, total.usage.output_tokens) for total in await totals_of(mesh)] == [(30, 150)]


class Thinker:
    async def generate(self, call):
        for tokens in (10, 100, 150, 400):
            call.unwritten = 3 * tokens
            await asyncio.sleep(0.12)
        return Completion(message=Message(parts=[Part(text="4")]))

    async def close(self):
        pass


async def test_hidden_output_is_reported_as_it_doubles_and_only_under_an_allowance(start_mesh):
    mesh = await start_mesh("router", extensions=[Extension("t", providers=[Provider("thinker", lambda _: Thinker())])])
    limited, free = await asyncio.gather(
        generate(mesh, "thinker/m", allowance=Allowance(tokens=9000)), generate(mesh, "thinker/m")
    )
    assert (limited.of("hidden_output_tokens"), free.of("hidden_output_tokens")) == ([100, 400], [])


async def test_a_cost_with_no_price_is_marked_unknown(start_mesh, stores, provider):
    mesh = await start_mesh("router", **provider.settings, **stores)
    provider.script = lambda body: "ok"
    for model, unpriced in (("mock/model", False), ("mock/unknown", True)):
        outcome = await generate(mesh, model)
        assert outcome.completion.usage.unpriced == outcome.of("attempt_started")[0].unpriced == unpriced
        assert (await mesh.router.EstimateCall(request_for(model))).unpriced == unpriced
        assert {total.model: total.usage.unpriced for total in await totals_of(mesh)}[model] == unpriced


@pytest.mark.parametrize("turn", [Turn("ok"), Turn(status=400), Turn("x", sever=True)])
async def test_a_request_is_freed_without_the_cycle_collector(start_mesh, provider, turn):
    def large_things_held():
        things = gc.get_objects()
        calls = [thing for thing in things if type(thing) is UnaryStreamCall and thing._method.endswith(b"/Generate")]
        return len(calls) + sum(type(thing) is Failover for thing in things)

    mesh = await start_mesh(**provider.settings, model_retries=0)
    provider.script = lambda body: turn
    await mesh.run()
    gc.collect()
    gc.disable()
    try:
        before = large_things_held()
        for _ in range(4):
            await mesh.run()
        assert large_things_held() <= before + 1  # The last may still be ending.
    finally:
        gc.enable()
