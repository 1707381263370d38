"""What particular providers and servers send, refuse and leave out."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.router.prices import look_up
from runyard.router.providers.think_tags import ThinkTags
from runyard.v1.message_pb2 import ToolDefinition
from tests.router import apis
from tests.router.apis import Replayer, Reply, chat, failure, fragment, messages, responses, sse
from tests.router.calls import assistant, generate, results, statuses, tool_call, user

TOOLS = [ToolDefinition(name="lookup")]
SCHEMA = '{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"]}'
THOUGHTS = {
    "<think>Two and two.</think>4": "4",
    "\n<think>\nHm.\n</think>\n\nUse <think> and </think>.": "Use <think> and </think>.",
    "<think></think><thinking>a</thinking> [THINK]b[/THINK]4": "4",
    "◁think▷a◁/think▷<b>4</b>": "<b>4</b>",
    "<think>\nNever closed": "",
    **{
        answer: answer
        for answer in (
            "The <think>x</think> tag.",
            "<think> is a tag.",
            "<think> and </think> are tags.",
            "  <thinker>4</thinker>",
            "<th",
            "```\n</think>\n```",
        )
    },
}


@pytest.mark.parametrize("text", THOUGHTS)
@given(st.sets(st.integers(1, 60)))
def test_thinking_is_left_out_wherever_the_chunks_end(text, cuts):
    streamed, ends = [], sorted({0, *cuts, len(text)})
    tags = ThinkTags(streamed.append, "")
    for start, end in pairwise(ends):
        tags.feed(text[start:end])
    assert tags.finish(whole=True) == "".join(streamed) == THOUGHTS[text]


async def test_thinking_in_tags_is_neither_streamed_nor_stored(rig):
    mesh, server = rig
    server.replies = [
        chat(*({"content": piece} for piece in ("<th", "ink>hm</thi", "nk>", "4"))),
        chat({"content": "The template opened it.\n</think>\n\n4"}),
        chat({"content": "<reasoning>why</reasoning>4"}),
    ]
    outcome = await generate(mesh, "openai-chat/m")
    assert (outcome.of("text"), outcome.text) == (["4"], "4")
    assert (await generate(mesh, "openai-chat/m")).text == "4"
    assert "why" in (await generate(mesh, "openai-chat/m", instructions="Explain in <reasoning> tags.")).text


@pytest.mark.parametrize(
    ("model", "old"),
    [
        ("anthropic.claude-3-5-sonnet-20241022-v2:0", True),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", True),
        ("global.anthropic.claude-opus-4-6-v1", True),
        ("arn:aws:bedrock:eu-west-1:1:application-inference-profile/abc", True),
        ("us.anthropic.claude-opus-4-7", False),
        ("us.anthropic.claude-sonnet-5", False),
    ],
)
async def test_bedrock_gets_an_api_version_that_the_model_has(rig, model, old):
    await generate(rig[0], f"bedrock/{model}")
    assert (rig[1].last["anthropic_version"] == "bedrock-2023-05-31") is old


@pytest.mark.parametrize(
    ("api", "refusal"),
    [
        ("anthropic", "The compiled grammar is too large, which would cause performance issues."),
        ("bedrock", "output_config.format: Extra inputs are not permitted"),
        ("openai-chat", "This response_format type is unavailable now"),
        ("openai-responses", "Invalid schema for text.format 'answer'"),
    ],
)
async def test_a_refused_output_schema_moves_to_the_instructions_and_stays_there(rig, api, refusal):
    mesh, server = rig
    server.replies = [failure(400, refusal)]
    for _ in range(2):
        assert (await generate(mesh, f"{api}/strict", output_schema_json=SCHEMA)).text == "ok"
    sent = [(b"json_schema" in request.body, b"JSON Schema" in request.body) for request in server.received]
    assert sent == [(True, False), (False, True), (False, True)]


@pytest.mark.parametrize(
    "reply",
    [
        failure(400, "no tool `lookpu`", code="tool_use_failed"),
        sse({"error": {"message": "no tool `lookpu`", "code": "tool_use_failed", "status_code": 400}}),
        failure(500, "error parsing tool call: no tool `lookpu`"),
    ],
)
async def test_a_model_is_told_of_a_call_that_could_not_be_read(rig, reply):
    mesh, server = rig
    server.replies = [reply]
    outcome = await generate(mesh, "openai-chat/clumsy", tools=TOOLS)
    assert outcome.text == "ok" and outcome.of("attempt_failed")[0].usage.input_tokens
    assert "lookpu" in server.last["messages"][-1]["content"]

    server.replies = [reply] * 3
    assert (await generate(mesh, "openai-chat/clumsy", tools=TOOLS)).error.reason == "MODEL_OUTPUT_MALFORMED"
    assert not (await statuses(mesh, "openai-chat/clumsy"))[0].resting_reason


def failed(code):
    return responses(end="failed", error={"code": code, "message": "no"})


@pytest.mark.parametrize(
    ("api", "reply", "reason", "resting"),
    [
        ("openai-responses", failure(403, code="model_not_found"), "MODEL_NOT_FOUND", 1),
        ("bedrock", Reply({"message": "You don't have access to the model."}, 403), "MODEL_NOT_FOUND", 1),
        ("openai-responses", failed("bio_policy"), "MODEL_REJECTED_REQUEST", 0),
        ("openai-responses", failed("image_too_small"), "MODEL_REJECTED_REQUEST", 0),
        ("openai-responses", failed("server_error"), "PROVIDER_UNAVAILABLE", 0),
        ("anthropic", sse({"type": "error", "error": {"type": "overloaded_error"}}), "PROVIDER_UNAVAILABLE", 1),
        ("openai-chat", sse({"error": {"code": "content_filter"}}), "MODEL_REJECTED_REQUEST", 0),
        ("openai-responses", failed("project_spend_limit_exceeded"), "PROVIDER_OUT_OF_CREDIT", 2),
        ("anthropic", failure(429, error_code="contract_spend_limit_reached"), "PROVIDER_OUT_OF_CREDIT", 2),
    ],
)
async def test_an_error_rests_no_more_than_it_concerns(start_mesh, api, reply, reason, resting):
    async with Replayer() as server:
        mesh = await start_mesh("router", providers=server.providers, model_retries=0)
        server.replies = [reply]
        assert (await generate(mesh, f"{api}/a")).error.reason == reason
        assert sum(bool(model.resting_reason) for model in await statuses(mesh, f"{api}/a", f"{api}/b")) == resting


async def test_thinking_that_only_the_total_counts_is_output(rig):
    rig[1].replies = [chat({"content": "4"}, usage={"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 411})]
    assert (await generate(rig[0], "openai-chat/gemini")).completion.usage.output_tokens == 401


async def test_argument_names_that_claude_refuses_are_mapped_both_ways(rig):
    mesh, server = rig
    properties = {"$filter": {}, "ids[]": {}, "ids": {}, "rows": {"items": {"$ref": "#/$defs/row"}}, "free": {}}
    schema = {"properties": properties, "required": ["$filter"], "$defs": {"row": {"properties": {"año": {}}}}}
    tools = [ToolDefinition(name="lookup", input_schema_json=json.dumps(schema))]
    real = {"$filter": "x", "ids[]": [1], "ids": 2, "rows": [{"año": 1}], "free": {"filter": 1, "año": 2}}
    history = [user("hi"), assistant(tool_call("c", arguments=json.dumps(real))), results({"c": "done"})]

    await generate(mesh, "anthropic/m", tools=tools, messages=history)

    offered, plain = server.last["tools"][0]["input_schema"], server.last["messages"][1]["content"][0]["input"]
    assert list(plain) == list(offered["properties"]) and all(name.isidentifier() for name in plain)
    assert (offered["required"], plain["rows"], plain["free"]) == (["filter"], [{"ano": 1}], real["free"])
    server.replies = [sse(*messages(apis.tool_block("t", arguments=json.dumps(plain)), stop="tool_use"))]
    assert json.loads((await generate(mesh, "anthropic/m", tools=tools)).calls[0].arguments_json) == real


async def test_deepseek_gets_its_reasoning_back_on_every_turn(rig):
    mesh, server = rig
    model, history = "openai-chat/deepseek-v4-pro", [user("a"), assistant("from another model"), user("b")]
    server.replies = [
        chat({"reasoning_content": "first"}, fragment("{}", "lookup", id="c", index=0)),
        chat({"reasoning_content": "second"}, {"content": "done"}),
    ]
    for following in (results({"c": "found"}), user("and then?")):
        history += [(await generate(mesh, model, tools=TOOLS, messages=history)).completion.message, following]

    await generate(mesh, model, tools=TOOLS, messages=history, instructions="These have changed.")

    turns = [message for message in server.last["messages"] if message["role"] == "assistant"]
    assert [turn["reasoning_content"] for turn in turns] == ["", "first", "second"]


async def test_gpt_oss_can_call_tools_under_a_schema_and_claude_is_cached_on_openrouter(rig):
    mesh, server = rig
    await generate(mesh, "openai-chat/gpt-oss:20b", tools=TOOLS, output_schema_json=SCHEMA)
    assert not server.last.keys() & {"response_format", "cache_control"}
    await generate(mesh, "openai-chat/anthropic/claude-sonnet-5.6")
    assert server.last["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize(
    ("model", "provider", "url", "priced"),
    [
        ("deepseek-chat", "deepseek", "https://api.deepseek.com", True),
        ("gpt-4o", "gateway", "https://llm.example.com/v1", True),
        ("deepseek-chat", "gpu", "https://llm.example.com/v1", False),
        ("gpt-oss-120b", "gpu", "http://127.0.0.1:8000/v1", False),
        ("deepseek-chat", "deepseek-local", "http://127.0.0.1:8000/v1", False),
        ("gpt-4o", "ollama", "http://127.0.0.1:8000/v1", False),
    ],
)
def test_a_model_that_anyone_can_host_is_priced_only_at_a_known_seller(model, provider, url, priced):
    assert (look_up(model, provider, url) != (None, None)) is priced
