"""One trace for a run, through the real exporter."""

import json
import logging

import pytest

from runyard.kit.telemetry import JsonFormatter
from runyard.v1 import run_pb2
from tests.support.collector import Collector
from tests.support.endpoint import ToolEndpoint
from tests.support.provider import call
from tests.support.runs import apply, decide, finished, pending, reaches

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
async def collector(monkeypatch):
    async with Collector() as collecting:
        for name, value in collecting.env.items():
            monkeypatch.setenv(name, value)
        yield collecting


async def traced_run(mesh, **request):
    request = run_pb2.CreateRunRequest(input="PRIVATE question", **request)
    return await mesh.orchestrator.CreateRun(
        request, metadata=[*mesh.metadata, ("traceparent", f"00-{TRACE}-{PARENT}-01")]
    )


async def test_one_trace_covers_every_hop_a_wait_and_a_restart(start_mesh, provider, collector):
    provider.script = [call("refund", note="PRIVATE argument"), "PRIVATE answer"]
    async with ToolEndpoint(["PRIVATE result"]) as endpoint:
        settings = provider.settings | {"tools": {"http": [endpoint.tool()]}}
        mesh = await start_mesh(**settings)
        await apply(
            mesh, name="shop", instructions="PRIVATE instructions", tools=["refund"], context={"collections": ["*"]}
        )
        run = await traced_run(mesh, agent="shop", conversation_id="c")
        await reaches(mesh, run, "WAITING")
        await mesh.stop()
        mesh = await start_mesh(**settings)
        await decide(mesh, *await pending(mesh, run))
        await finished(mesh, run)
        await mesh.stop()

    spans = [
        (service, span) for service, span in collector.spans.values() if span.trace_id.hex() == run.trace_id == TRACE
    ]
    services = {"orchestrator", "router", "tool", "retrieval", "memory"}
    assert {service for service, _ in spans} == services
    assert {span.parent_span_id.hex() for _, span in spans} - {span.span_id.hex() for _, span in spans} == {PARENT}
    attributes = [(item.key, item.value) for _, span in spans for item in span.attributes]
    operations = {value.string_value for key, value in attributes if key == "gen_ai.operation.name"}
    assert operations >= {"invoke_agent", "chat", "execute_tool"}
    assert [value.int_value for key, value in attributes if key == "gen_ai.usage.input_tokens"] == [10, 10]
    assert TRACE in endpoint.received[0].headers["traceparent"]
    assert not any(secret in str(collector.spans) for secret in ("PRIVATE", mesh.key))


async def test_logs_are_json_with_the_trace_id_even_with_tracing_off(start_mesh, provider, caplog):
    caplog.set_level(logging.INFO, "runyard")
    caplog.handler.setFormatter(JsonFormatter())
    provider.script = ["PRIVATE answer"]
    mesh = await start_mesh(**provider.settings)
    await finished(mesh, await traced_run(mesh))
    await mesh.stop()
    lines = [json.loads(line) for line in caplog.text.splitlines()]
    assert [line["trace_id"] for line in lines if line["message"] == "run finished"] == [TRACE]
    assert "PRIVATE" not in caplog.text
