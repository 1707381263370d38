"""The real default model, which is downloaded on first use. It answers greedily, so the same way each time."""

import asyncio
import json
import subprocess

import pytest

from runyard.router.endpoints import LOCAL_MODEL
from runyard.router.providers.local.files import gguf_for
from runyard.v1.message_pb2 import SPEAKER_USER, Message, Part, Reference
from runyard.v1.router_pb2 import STOP_REASON_LENGTH, GenerateRequest
from tests.support.fixed_day import fixed_day
from tests.support.mesh import eventually
from tests.support.runs import of_kind, shown_text
from tests.support.servers import free_port, tool

pytestmark = pytest.mark.timeout(600)
CALCULATOR = {"name": "calculator", "description": "Does arithmetic.", "input_schema_json": '{"type": "object"}'}


def asking(text, *passages, most=16, **request):
    parts = [Part(reference=Reference(label=str(number), text=text)) for number, text in enumerate(passages, 1)]
    message = Message(speaker=SPEAKER_USER, parts=[*parts, Part(text=text)])
    return GenerateRequest(messages=[message], settings={"max_output_tokens": most}, **request)


async def complete(mesh, request):
    return [response async for response in mesh.router.Generate(request)][-1].completion


async def check_the_agent_loop(mesh):
    with fixed_day():
        events = await mesh.events("Use the calculator to work out 1234 * 5678.", options={"tools": ["calculator"]})
    assert [finished.result for finished in of_kind(events, "tool_finished")] == ["7006652"]
    assert shown_text(events) == events[-1].run_finished.run.output
    assert "7006652" in shown_text(events).replace(",", "")
    assert len(of_kind(events, "text_delta")) > 1
    first, second = (finished.usage for finished in of_kind(events, "model_finished"))
    assert second.cache_read_tokens >= first.input_tokens and not second.estimated


async def test_it_calls_a_tool_reads_passages_and_can_be_cancelled(start_mesh):
    mesh = await start_mesh(providers={"local": {"options": {"threads": 1}}})
    await check_the_agent_loop(mesh)

    story = mesh.router.Generate(asking("Write a very long story.", most=4000))
    while not (await story.read()).text:
        pass
    story.cancel()
    question = asking("How many bikes has the shop?", "The shop has 14 bikes.", "The roof is red.", tools=[CALCULATOR])
    assert "14" in (await complete(mesh, question)).message.parts[0].text

    cut = await complete(mesh, asking("Write a very long story.", most=3))
    assert (cut.stop_reason, cut.usage.output_tokens, cut.usage.estimated) == (STOP_REASON_LENGTH, 3, False)
    schema = {"properties": {"cold": {"type": "boolean"}}, "required": ["cold"], "additionalProperties": False}
    shaped = await complete(mesh, asking("Is ice cold?", output_schema_json=json.dumps({"type": "object", **schema})))
    assert list(json.loads(shaped.message.parts[0].text)) == ["cold"]


async def test_the_agent_loop_on_a_real_llama_server(start_mesh, tmp_path):
    program, port, log = tool("llama-server"), free_port(), tmp_path / "llama-server.log"
    model = await asyncio.to_thread(gguf_for, LOCAL_MODEL)
    options = (
        f"--host 127.0.0.1 --port {port} --api-key test-key --jinja --offline --temp 0 --threads 1 --ctx-size 2048"
    )
    provider = {"api": "openai-chat", "base_url": f"http://127.0.0.1:{port}/v1", "api_key": "test-key"}
    with log.open("w") as output:
        server = subprocess.Popen([program, "--model", model, *options.split()], stdout=output, stderr=output)
    try:
        mesh = await start_mesh(providers={"llama": provider}, models={"default": "llama/granite"})
        await eventually(lambda: "listening on" in log.read_text(errors="replace") or server.poll(), 120)
        assert server.poll() is None, log.read_text(errors="replace")
        await check_the_agent_loop(mesh)
    finally:
        server.kill()
        server.wait()
