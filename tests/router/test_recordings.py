"""Real providers' recorded streams and real tool schemas, through the SDKs and gRPC."""

import json
import re

import pytest

from runyard.router.argument_names import argument_names
from runyard.v1.message_pb2 import ToolDefinition
from runyard.v1.router_pb2 import STOP_REASON_LENGTH, STOP_REASON_REFUSAL
from tests.router.apis import APIS, Reply, chat, fragment
from tests.router.calls import generate
from tests.support.servers import SHARED_DATA, needs_shared_data

pytestmark = needs_shared_data

REASONS = {
    "invalid_request": {"MODEL_REJECTED_REQUEST"},
    "not_found": {"MODEL_NOT_FOUND"},
    "rate_limit": {"PROVIDER_RATE_LIMITED"},
    "stream_error": {"MODEL_REJECTED_REQUEST", "PROVIDER_OUT_OF_CREDIT"},
    "truncated_tool_call": {"TRUNCATED_TOOL_CALL"},
}


@pytest.mark.parametrize("path", sorted(SHARED_DATA.glob("wire/*/*.json")), ids=lambda p: f"{p.parent.name}/{p.stem}")
async def test_a_recording_gives_its_text_calls_usage_or_error(rig, path):
    mesh, server = rig
    recording = json.loads(path.read_text())
    expected = recording["expect"]
    server.replies = [Reply(recording["body"], recording["status"], recording["content_type"])]

    outcome = await generate(mesh, f"{path.parent.name}/{path.stem}")

    if "tool_use_failed" in recording["body"]:
        assert (outcome.of("attempt_failed")[0].error.reason, outcome.text) == ("MODEL_OUTPUT_MALFORMED", "ok")
        return
    assert "".join(outcome.of("text")) == expected["text"]
    if expected["error"]:
        assert outcome.error.reason in REASONS[expected["error"]]
        assert "completion" not in outcome.kinds
        usage = outcome.of("attempt_failed")[0].usage
    else:
        assert outcome.text == expected["text"]
        calls = [{"name": call.tool, "arguments": json.loads(call.arguments_json)} for call in outcome.calls]
        assert calls == expected["tool_calls"]
        stop, usage = outcome.completion.stop_reason, outcome.completion.usage
        assert (stop == STOP_REASON_LENGTH) == (recording["stop_reason"] == "length")
        assert (stop == STOP_REASON_REFUSAL) == (recording["stop_reason"] == "refusal" or "refusal" in recording)
        assert outcome.completion.refusal == recording.get("refusal", outcome.completion.refusal)
    if expected["input_tokens"] is None:
        assert usage.estimated or not usage.input_tokens
    else:
        assert (usage.input_tokens, usage.output_tokens) == (expected["input_tokens"], expected["output_tokens"])
        assert not usage.estimated


def real_tools(valid):
    entries = map(json.loads, (SHARED_DATA / "tool-schemas.jsonl").read_text().splitlines())
    return [
        ToolDefinition(name=e["name"], description=e["description"], input_schema_json=json.dumps(e["input_schema"]))
        for e in entries
        if (e["input_schema"]["type"] == "object") == valid
    ]


@pytest.mark.parametrize("api", APIS)
async def test_valid_schemas_reach_every_api_unchanged(rig, api):
    mesh, server = rig
    tools = real_tools(valid=True)

    assert (await generate(mesh, f"{api}/m", tools=tools)).text == "ok"

    sent = [tool.get("function", tool) for tool in server.last["tools"]]
    assert len({tool["name"] for tool in sent}) == len(tools) == 29
    for tool, original in zip(sent, tools, strict=True):
        assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["name"])
        offered, schema = tool.get("parameters", tool.get("input_schema")), json.loads(original.input_schema_json)
        if api == "anthropic" and argument_names(original.input_schema_json):
            assert len(offered["properties"]) == len(schema["properties"])
            assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in offered["properties"])
        else:
            assert offered == schema


async def test_calls_come_back_under_their_real_names(rig):
    mesh, server = rig
    tools = real_tools(valid=True)
    await generate(mesh, "openai-chat/m", tools=tools)
    names = [tool["function"]["name"] for tool in server.last["tools"]]
    server.replies = [chat(*(fragment("{}", name, index=n, id=f"c{n}") for n, name in enumerate(names)))]

    outcome = await generate(mesh, "openai-chat/m", tools=tools)

    assert [call.tool for call in outcome.calls] == [tool.name for tool in tools]


async def test_invalid_schemas_are_refused_by_name(rig):
    tools = real_tools(valid=False)
    assert len(tools) == 2
    for tool in tools:
        outcome = await generate(rig[0], "anthropic/m", tools=[tool])
        assert (outcome.error.reason, outcome.events) == ("BAD_SCHEMA", [])
        assert tool.name in outcome.error.message
