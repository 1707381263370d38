"""Each vendor's default model, for real. `make test-live` runs those whose key is set, and spends a few cents."""

import json
import os
import struct
import zlib

import pytest

from runyard.router.endpoints import VENDORS
from runyard.v1.message_pb2 import Attachment, ModelSettings, Part, ToolDefinition
from runyard.v1.router_pb2 import STOP_REASON_TOOL_CALLS
from tests.router.calls import assistant, generate, request_for, results, tool_call, user

pytestmark = pytest.mark.skipif(not os.environ.get("LIVE_TESTS"), reason="calls hosted APIs: run `make test-live`")

SCHEMA = json.dumps({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]})
WEATHER = {
    "tools": [ToolDefinition(name="weather.now", description="The temperature in a city.", input_schema_json=SCHEMA)],
    "settings": ModelSettings(effort="low", max_output_tokens=2000),
}
QUESTION = user("How warm is it in Oslo? Use the tool, and answer in digits.")


@pytest.fixture(params=VENDORS)
def model(request):
    if not os.environ.get(key := f"{request.param.upper()}_API_KEY"):
        pytest.skip(f"{key} is not set")
    return f"{request.param}/{VENDORS[request.param].default_model}"


@pytest.fixture
async def mesh(model, start_mesh):
    return await start_mesh("router")


async def test_a_tool_loop_stays_within_its_estimate(mesh, model):
    most = await mesh.router.EstimateCall(request_for(model, messages=[QUESTION], **WEATHER))
    asked = await generate(mesh, model, messages=[QUESTION], **WEATHER)
    assert (asked.completion.stop_reason, asked.calls[0].tool) == (STOP_REASON_TOOL_CALLS, "weather.now")
    assert 0 < asked.completion.usage.input_tokens <= most.input_tokens
    assert 0 < asked.completion.usage.cost_usd <= most.cost_usd

    history = [QUESTION, asked.completion.message, results({call.id: "17 C" for call in asked.calls})]
    answered = await generate(mesh, model, messages=history, **WEATHER)
    assert "17" in answered.text == "".join(answered.of("text"))


async def test_it_carries_on_another_providers_tool_loop(mesh, model):
    call = tool_call("functions.weather:0", "weather.now", '{"city": "Oslo"}')
    history = [QUESTION, assistant(call), results({"functions.weather:0": "17 C"})]
    assert "17" in (await generate(mesh, model, messages=history, **WEATHER)).text


async def test_structured_output(mesh, model):
    outcome = await generate(mesh, model, messages=[user("What is Norway's capital?")], output_schema_json=SCHEMA)
    assert json.loads(outcome.text)["city"] == "Oslo"


async def test_an_image(mesh, model):
    if model.startswith("groq/"):
        pytest.skip("this model reads text only")
    outcome = await generate(mesh, model, messages=[user("What colour is this?", red_square())])
    assert "red" in outcome.text.lower()


def red_square():
    def chunk(content):
        return struct.pack("!I", len(content) - 4) + content + struct.pack("!I", zlib.crc32(content))

    rows = zlib.compress((b"\0" + b"\xff\0\0" * 64) * 64)
    chunks = [b"IHDR" + struct.pack("!IIBBBBB", 64, 64, 8, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"]
    data = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))
    return Part(attachment=Attachment(name="red.png", media_type="image/png", data=data))
