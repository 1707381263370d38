import asyncio
import socket

from tests.deploy.collector import Collector
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, decide, finished, pending


async def test_a_run_keeps_one_trace_through_a_new_owner_and_a_wait(start_mesh, provider, monkeypatch):
    async with Collector() as collector, ToolEndpoint() as shop:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        provider.script = [Turn("One", hold=asyncio.Event()), call("refund"), "Done."]
        settings = provider.settings | {"tools": {"http": [shop.tool("refund")]}}
        first = await start_mesh(**settings)
        await apply(first, name="shop", tools=["refund"])
        run = await create(first, agent="shop")
        await eventually(lambda: provider.received)
        await first.stop()
        second = await start_mesh(**settings)
        await decide(second, *await pending(second, run))
        assert (await finished(second, run)).trace_id == run.trace_id
        await second.stop()
    generating = [span for _, span in collector.spans.values() if span.name.endswith("/Generate")]
    assert [span.trace_id.hex() for span in generating] == [run.trace_id] * 3
    assert run.trace_id in shop.received[0].headers["traceparent"]


async def test_a_collector_that_never_answers_holds_up_no_run_and_no_stop(start_mesh, provider, monkeypatch):
    provider.by_turn("Hello.")
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
        mesh = await start_mesh(**provider.settings)
        assert [(await mesh.run()).output for _ in range(3)] == ["Hello."] * 3
        await mesh.stop()
