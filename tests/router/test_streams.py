"""Odd servers, broken streams and hostile bodies."""

import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.router.providers.wire import ServerSentEvents
from runyard.v1.router_pb2 import STOP_REASON_LENGTH, STOP_REASON_REFUSAL, STOP_REASON_TOOL_CALLS
from tests.router import apis
from tests.router.apis import APIS, Reply, chat, chunk, fragment, messages, output_message, responses, sse
from tests.router.calls import generate, request_for
from tests.support.mesh import eventually
from tests.support.provider import Turn

A, B = '{"a": 1}', '{"b": 2}'
CALL_STREAMS = {
    "no index": (
        [fragment('{"a"', "f", id="1"), fragment(": 1}"), fragment("", "g", id="2"), fragment(B)],
        [("f", A), ("g", B)],
    ),
    "no index and no id": ([fragment(A, "f"), fragment(B, "f")], [("f", A), ("f", B)]),
    "one index for all": ([fragment(A, "f", index=0, id="1"), fragment(B, "f", index=0, id="2")], [("f", A), ("f", B)]),
    "one id for all": ([fragment(A, "f", index=0, id="1"), fragment(B, "f", index=1, id="1")], [("f", A), ("f", B)]),
    "a new id on each chunk": ([fragment('{"a"', "f", index=0, id="1"), fragment(": 1}", index=0, id="2")], [("f", A)]),
    "interleaved": (
        [
            fragment('{"a"', "f", index=0, id="1"),
            fragment('{"b"', "g", index=1, id="2"),
            fragment(": 1}", index=0),
            fragment(": 2}", index=1),
        ],
        [("f", A), ("g", B)],
    ),
    **{
        f"many, interleaved by {field}": (
            [fragment('{"n": ', "f", **{field: kind(n)}) for n in range(40)]
            + [fragment(f"{n}}}", **{field: kind(n)}) for n in range(40)],
            [("f", f'{{"n": {n}}}') for n in range(40)],
        )
        for field, kind in (("index", int), ("id", str))
    },
    "resent, encoded twice": (
        [fragment(piece, "f", index=0, id="1") for piece in ('{"a"', ": 1}", json.dumps(A))],
        [("f", A)],
    ),
    "resent, spaced anew": ([fragment(piece, "f", index=0, id="1") for piece in ('{"a":1}', A)], [("f", A)]),
    "only encoded twice": ([fragment(json.dumps(A), "f", id="1")], [("f", A)]),
    "opened with an empty object": ([fragment("{}", "f", id="1"), fragment(A)], [("f", A)]),
    "a nested object in a chunk of its own": (
        [fragment('{"x": ', "f", id="1"), fragment(A), fragment("}")],
        [("f", '{"x": {"a": 1}}')],
    ),
    "invalid JSON is kept for the model to be told": (
        [fragment('{"x": ', "f", id="1"), fragment(A)],
        [("f", '{"x": {"a": 1}')],
    ),
    "an object, not text": ([fragment({"a": 1}, "f", id="1")], [("f", '{"a":1}')]),
    "a huge integer": ([fragment(f'{{"n": {10**30}}}', "f", id="1")], [("f", f'{{"n": {10**30}}}')]),
    **{
        f"no arguments as {none!r}": ([fragment(none, "f", id="1")], [("f", "{}")]) for none in (None, "", "null", "{}")
    },
}


@pytest.mark.parametrize("case", CALL_STREAMS)
async def test_streamed_calls_are_put_together(rig, case):
    mesh, server = rig
    deltas, expected = CALL_STREAMS[case]
    server.replies = [chat(*deltas, finish="stop")]

    outcome = await generate(mesh, "openai-chat/m")

    assert [(call.tool, call.arguments_json) for call in outcome.calls] == expected
    assert len({call.id for call in outcome.calls} - {""}) == len(expected)
    assert outcome.completion.stop_reason == STOP_REASON_TOOL_CALLS


async def test_chunks_with_no_choices_or_delta_still_give_usage(rig):
    mesh, server = rig
    usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    server.replies = [sse({"choices": []}, {}, chunk({"content": "a"}), chunk(None) | usage, chunk(None, "stop"))]

    outcome = await generate(mesh, "openai-chat/m")

    assert (outcome.text, outcome.completion.usage.input_tokens, outcome.completion.usage.output_tokens) == ("a", 7, 3)


CUT_CALL = {"type": "response.output_item.added", "item": {"type": "function_call"}}
UNFINISHED = [
    ("openai-chat", sse(chunk({"content": "half"}))),
    ("openai-chat", sse(chunk(fragment(A, "f", id="1")))),
    ("openai-chat", sse(chunk(fragment('{"a"', "f", id="1")), "[DONE]")),
    ("openai-chat", chat({"content": "half"}, finish="error")),
    ("openai-responses", sse({"type": "response.output_text.delta", "delta": "half"})),
    ("openai-responses", sse(CUT_CALL) + responses()),
    ("openai-responses", responses(end="failed", error={"code": "server_error", "message": "oops"})),
    ("anthropic", sse(*messages(apis.tool_block("1", arguments='{"a"'))[:-3])),
    ("anthropic", sse(*messages(apis.thinking_block("hm", "sig"))[:3])),
    ("bedrock", apis.aws_frames(*messages(apis.text_block("half")))[:-30]),
    *(
        (api, body)
        for api in APIS
        for body in ("", "<html>", sse("{oops"), sse([1]), sse("[" * 5000), b"data: \xff\n\n")
    ),
]


@pytest.mark.parametrize(("api", "body"), UNFINISHED, ids=range(len(UNFINISHED)))
async def test_an_unfinished_or_unreadable_stream_fails_its_attempt(rig, api, body, caplog):
    mesh, server = rig
    server.replies = [body]

    outcome = await generate(mesh, f"{api}/m")

    assert (outcome.error.reason, outcome.kinds[-1]) == ("PROVIDER_UNAVAILABLE", "attempt_failed")
    assert "adapter" not in caplog.text


async def test_a_setting_accepts_unfinished_streams_but_never_half_a_call(start_mesh, rig):
    _, server = rig
    lax = server.providers["openai-chat"] | {"accept_unfinished_streams": True}
    mesh = await start_mesh("router", providers={"lax": lax}, model_retries=0)
    server.replies = [sse(chunk({"content": "whole"})), *(sse(chunk(fragment(a, "f", id="1"))) for a in (A, '{"a', ""))]

    assert (await generate(mesh, "lax/m")).text == "whole"
    assert len((await generate(mesh, "lax/m")).calls) == 1
    assert (await generate(mesh, "lax/m")).error.reason == "PROVIDER_UNAVAILABLE"
    assert (await generate(mesh, "lax/m")).error.reason == "PROVIDER_UNAVAILABLE"


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("openai-chat", chat(fragment('{"a"', "f", id="1"), finish="length")),
        ("openai-responses", sse(CUT_CALL) + responses(end="incomplete")),
    ],
    ids=APIS[:2],
)
async def test_a_length_stop_inside_a_call_is_an_error(rig, api, body):
    rig[1].replies = [body]
    outcome = await generate(rig[0], f"{api}/m")
    assert outcome.error.reason == "TRUNCATED_TOOL_CALL"
    assert outcome.of("attempt_failed")[0].usage.output_tokens == 5


async def test_responses_length_stop_refusal_and_parallel_calls(rig):
    mesh, server = rig
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": A} for name in "fg"]
    server.replies = [
        responses(output_message("so f"), end="incomplete", incomplete_details={"reason": "max_output_tokens"}),
        responses({"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}),
        responses(*calls),
    ]

    cut, refusal, parallel = [await generate(mesh, "openai-responses/m") for _ in range(3)]

    assert (cut.text, cut.completion.stop_reason) == ("so f", STOP_REASON_LENGTH)
    assert (refusal.completion.refusal, refusal.completion.stop_reason) == ("No.", STOP_REASON_REFUSAL)
    assert [call.tool for call in parallel.calls] == ["f", "g"]


async def test_a_refused_or_schema_breaking_turn_runs_no_tool(rig):
    mesh, server = rig
    server.replies = [sse(*messages(apis.tool_block("1"), stop=s)) for s in ("refusal", "schema_enforcement_failed")]
    assert (await generate(mesh, "anthropic/m")).calls == []
    assert "fits the schema" in (await generate(mesh, "anthropic/m")).error.message


async def test_an_error_sent_as_plain_json_with_status_200(rig):
    rig[1].replies = [Reply({"error": {"code": 402, "message": "no credit"}}, content_type="application/json")]
    assert (await generate(rig[0], "openai-chat/m")).error.reason == "PROVIDER_OUT_OF_CREDIT"


async def test_odd_characters_and_absurd_counts(rig):
    mesh, server = rig
    pieces = ["\ud83d", "\ude00", "\0", "\u2028", "\ud800"]
    usage = {"prompt_tokens": 10**30, "completion_tokens": -4}
    server.replies = [chat(*({"content": piece} for piece in pieces), fragment("\udc00", "\ud800"), usage=usage)]

    outcome = await generate(mesh, "openai-chat/m")

    assert outcome.text == "".join(outcome.of("text")) == "😀\0\u2028\ufffd"
    assert outcome.completion.usage.estimated
    assert 0 < outcome.completion.usage.input_tokens < 100


@given(st.lists(st.integers(0, 70)), st.sampled_from([b"\n", b"\r\n"]))
def test_events_do_not_depend_on_how_the_body_is_cut(cuts, line_end):
    body = ": ping\n\nevent: x\ndata: é\n\ndata:one\ndata:two\n\ndata: [DONE]\n\n".encode().replace(b"\n", line_end)
    framing, edges = ServerSentEvents(), [0, *sorted(cuts), len(body)]
    events = [event for start, end in pairwise(edges) for event in framing(body[start:end])]
    assert [event.split() for event in events] == [["é".encode()], [b"one", b"two"], [b"[DONE]"]]


async def test_the_first_delta_leaves_alone_and_the_rest_merge_even_if_the_provider_goes_quiet(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings)
    provider.script = [Turn(["tok "] * 200, hold=asyncio.Event())]
    stream, texts = mesh.router.Generate(request_for()), []

    async for event in stream:
        texts += [event.text] if event.text else []
        if "".join(texts) == "tok " * 200:
            break
    stream.cancel()

    assert texts[0] == "tok "
    assert len(texts) < 50


@pytest.mark.parametrize("api", [*APIS, "bedrock"])
async def test_connections_are_reused(rig, api):
    mesh, server = rig
    server.connections.clear()
    for _ in range(3):
        assert (await generate(mesh, f"{api}/m")).text == "ok"
    assert len(server.connections) == 1


async def test_hundreds_of_streams_are_open_at_once(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings)
    release = asyncio.Event()
    provider.script = lambda body: Turn("ok", hold=release)

    calls = asyncio.gather(*(generate(mesh) for _ in range(250)))
    await eventually(lambda: len(provider.received) == 250)
    release.set()

    assert {outcome.text for outcome in await calls} == {"ok"}
