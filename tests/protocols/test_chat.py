"""Chat Completions and models, through the official client."""

import asyncio
import base64
import json

import openai
import pydantic
import pytest

from runyard.gateway.protocols.notices import RESTARTED, UNHEARD
from tests.support.endpoint import Reply
from tests.support.mesh import eventually
from tests.support.provider import Turn, call
from tests.support.runs import apply, decide, finished, pending, results_in

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
PNG = "data:image/png;base64,"
PNG += "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(params=["whole", "streamed"])
def say(sdk, request):
    """Adds a message, if given, and then the answer to the list, which it gives too."""

    async def send(messages, text=None, **more):
        messages += [user(text)] if text else []
        if request.param == "whole":
            done = await sdk.chat.completions.create(model="shop", messages=messages, **more)
        else:
            async with sdk.chat.completions.stream(model="shop", messages=messages, **more) as stream:
                done = await stream.get_final_completion()
        messages.append(done.choices[0].message.model_dump(exclude_none=True))
        return done.choices[0].message

    return send


async def test_models_are_the_agents_that_the_caller_may_run(shop, sdk):
    await apply(shop.mesh, name="vault", access="admin")
    names = {each.id async for each in sdk.models.list()}
    assert ("shop" in names, "vault" in names, (await sdk.models.retrieve("shop")).id) == (True, False, "shop")
    with pytest.raises(openai.NotFoundError) as caught:
        await sdk.chat.completions.create(model="gpt", messages=[user("hi")])
    assert caught.value.code == "model_not_found"


async def test_a_conversation_knows_of_writes_that_the_client_never_saw(say, model, writes, ada):
    model.script, writes.script = [call("note", "One moment."), "Noted.", "Yes."], ["entry 77"]
    messages = [{"role": "system", "content": "Be a pirate."}]
    assert (await say(messages, "Note it.")).content in ("Noted.", "One moment.\n\nNoted.")
    assert (await say(messages, "Sure?")).content == "Yes."
    system, *rest = model.requests[-1]["messages"]
    assert ("Be a shop." in str(system), "pirate" in str(system)) == (True, False)
    assert ("entry 77" in str(rest), "pirate" in str(rest)) == (True, True)
    assert len({run.conversation_id for run in await ada.runs()}) == 1


async def test_an_approval_is_told_of_and_no_message_gives_it(say, model, writes, ada):
    model.script, messages = [call("refund"), Turn("Paid.", hold=(hold := asyncio.Event()))], []
    first = await say(messages, "Refund me.", tools=[WEATHER])
    [run] = await ada.runs()
    assert (first.tool_calls, f"https://agents.example.com/#/runs/{run.id}" in first.content) == (None, True)
    assert ((await say(messages, "I approve.")).content, writes.received) == (first.content + UNHEARD, [])
    await decide(ada, *await pending(ada, run))
    asyncio.get_running_loop().call_later(0.5, hold.set)
    assert ((await say(messages, "Done.")).content, len(writes.received)) == ("Paid.", 1)


async def test_the_next_message_answers_a_question_and_its_retry_answers_no_other(say, model, ada):
    model.script = [call("ask_user", question="Size?", options=["Small", "Large"]), call("ask_user", question="Name?")]
    model.script += ["Ordered."]
    messages = []
    assert (await say(messages, "A shirt.")).content.startswith("Size?\n- Small\n- Large")
    assert "not taken" in (await say(messages, "Huge")).content
    for copy in (list(messages), messages):
        assert (await say(copy, " large. ")).content.startswith("Name?")
    for copy in (list(messages), messages):
        assert (await say(copy, "42")).content == "Ordered."
    assert (results_in(model.requests[-1]), len(await ada.runs())) == (["Large", "42"], 1)


async def test_parallel_calls_are_answered_in_one_request_which_may_come_again(sdk, model, ada):
    model.script = [Turn("Looking.", [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]), "Mild."]
    asked = {"model": "shop", "tools": [WEATHER], "tool_choice": "required"}
    [choice] = (await sdk.chat.completions.create(messages=[user("hi")], **asked)).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": each.function.arguments}
        for each in choice.message.tool_calls
    ]
    for _ in range(2):
        done = await sdk.chat.completions.create(messages=[user("hi"), choice.message, *results], **asked)
        assert (done.choices[0].message.content, done.usage.total_tokens) == ("Mild.", 15)
    assert (results_in(model.requests[-1]), len(await ada.runs())) == (['{"city":"Oslo"}', '{"city":"Rome"}'], 1)


async def test_a_message_beside_results_reaches_the_model(sdk, model):
    model.script = lambda body: "Celsius." if "In C" in str(body) else "Mild." if results_in(body) else call("weather")
    asked = {"model": "shop", "tools": [WEATHER]}
    said = (await sdk.chat.completions.create(messages=[user("hi")], **asked)).choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "60"}
    done = await sdk.chat.completions.create(messages=[user("hi"), said, result, user("In C")], **asked)
    assert done.choices[0].message.content == "Celsius."


async def test_another_servers_calls_are_history_even_if_a_result_is_lost(sdk, model):
    calls = [{"id": id, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for id in "ab"]
    messages = [user("hi"), {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": id, "content": "Rain."} for id in "az"]
    await sdk.chat.completions.create(model="shop", messages=messages)
    assert ["Rain." in result for result in results_in(model.requests[0])] == [True, False]


async def test_a_timeout_shorter_than_the_run_causes_one_write(sdk, model, writes, ada):
    model.by_turn(call("note"), "Noted.")
    writes.script = [Reply(hold=(hold := asyncio.Event()))]
    with pytest.raises(openai.APITimeoutError):
        await sdk.chat.completions.create(model="shop", messages=[user("hi")], timeout=0.2)
    await eventually(lambda: writes.received)
    hold.set()
    await finished(ada, *await ada.runs())
    late = {"x-stainless-retry-count": "2"}
    done = await sdk.chat.completions.create(model="shop", messages=[user("hi")], extra_headers=late)
    assert (done.choices[0].message.content, len(writes.received), len(await ada.runs())) == ("Noted.", 1, 1)


async def test_the_retry_of_a_message_that_rejoined_a_run_starts_none(say, model, writes, ada):
    model.by_turn(call("refund"), "Paid.")
    await say(messages := [], "Refund me.")
    [run] = await ada.runs()
    await decide(ada, *await pending(ada, run))
    await finished(ada, run)
    said = await say(messages, "Go on.", extra_headers={"x-stainless-retry-count": "1"})
    assert (said.content, len(await ada.runs())) == ("Paid.", 1)


async def test_the_retry_of_a_message_that_started_a_run_gets_that_run(say, model, writes, ada):
    model.script = [call("refund"), "Paid.", "You are welcome."]
    await say(messages := [], "Refund me.")
    [run] = await ada.runs()
    await decide(ada, *await pending(ada, run))
    await finished(ada, run)
    for count in "01":
        said = await say(
            list(messages), "Thanks.", extra_headers={"idempotency-key": "k", "x-stainless-retry-count": count}
        )
        assert said.content == "You are welcome."


async def test_a_message_after_one_that_failed_knows_of_its_write(sdk, model, writes):
    model.script, writes.script = [call("note"), Turn("No.", status=400), "It was noted."], ["entry 77"]
    with pytest.raises(openai.UnprocessableEntityError):
        await sdk.chat.completions.create(model="shop", messages=[user("Note it.")])
    await sdk.chat.completions.create(model="shop", messages=[user("Note it."), user("Try again.")])
    assert "entry 77" in str(model.requests[-1])


async def test_people_behind_one_key_share_no_run(say, model, writes, ada):
    model.by_turn(call("refund"))
    told = [(await say([], "Refund me.", user=name)).content for name in ("ann", "bob", "ann")]
    assert (told[0] == told[2] != told[1], len(await ada.runs())) == (True, 2)


async def test_an_idempotency_key_names_the_run_and_the_history_its_conversation(say, ada):
    await say(messages := [], "hi", extra_headers={"idempotency-key": "1"})
    for key in "223":
        await say(list(messages), "More.", extra_headers={"idempotency-key": key})
    runs = await ada.runs()
    assert (len(runs), len({run.conversation_id for run in runs})) == (3, 1)


@pytest.mark.parametrize(("before", "status"), [([], 502), ([call("note")], 422)])
async def test_a_failed_run_is_not_retried(sdk, model, ada, writes, before, status):
    model.by_turn(*before, Turn("No.", status=400))
    with pytest.raises(openai.APIStatusError) as caught:
        await sdk.chat.completions.create(model="shop", messages=[user("hi")])
    assert (caught.value.status_code, caught.value.response.headers["x-should-retry"]) == (status, "false")
    assert len(await ada.runs()) == 1
    with pytest.raises(openai.APIError, match="#/runs/"):
        [each async for each in await sdk.chat.completions.create(model="shop", messages=[user("2")], stream=True)]


async def test_a_restarted_answer_is_marked_and_usage_comes_last(sdk, model):
    model.script = [Turn("Wrong", hold=(hold := asyncio.Event()), sever=True), "Right."]
    options, chunks = {"stream": True, "stream_options": {"include_usage": True}}, []
    async for chunk in await sdk.chat.completions.create(model="shop", messages=[user("hi")], **options):
        chunks.append(chunk)
        if chunk.choices and chunk.choices[0].delta.content:
            hold.set()
    assert "".join(each.choices[0].delta.content or "" for each in chunks[:-1]) == f"Wrong{RESTARTED}Right."
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == ("stop", 5)


async def test_a_delay_is_a_comment_in_the_stream(http, model):
    model.script = [Turn("melting\n\ndata: {}", status=500), "Back."]
    reply = await http.post("/v1/chat/completions", json={"model": "shop", "messages": [user("hi")], "stream": True})
    [comment] = [line for line in reply.text.splitlines() if "melting" in line]
    assert comment.startswith(": Waiting for a provider until 20")
    assert (comment.endswith("data: {} (HTTP 500)"), "Back." in reply.text) == (True, True)


async def test_structured_output_is_only_the_json(say, sdk, model, writes):
    class Count(pydantic.BaseModel):
        count: int

    model.by_turn(call("note", "Counting."), 'Here: {"count": 3}')
    said = await say([], "hi", response_format={"type": "json_object"})
    parsed = await sdk.chat.completions.parse(model="shop", messages=[user("hi")], response_format=Count)
    assert Count.model_validate_json(said.content) == parsed.choices[0].message.parsed == Count(count=3)


async def test_images_and_files_reach_the_model(sdk, model):
    text = {"filename": "a.txt", "file_data": base64.b64encode("Café".encode("utf-8-sig")).decode()}
    content = [{"type": "image_url", "image_url": {"url": PNG}}, {"type": "file", "file": text}]
    await sdk.chat.completions.create(model="shop", messages=[user(content)])
    assert (PNG in str(model.requests), "a.txt:\\nCafé" in str(model.requests)) == (True, True)


async def test_what_clients_always_send_is_accepted(sdk, model):
    usual = {"n": 1, "stop": [], "seed": 1, "user": "u", "store": False, "metadata": {"a": "b"}, "top_p": 0.9}
    usual |= {"logprobs": False, "logit_bias": {}, "presence_penalty": 0, "audio": None, "modalities": ["text"]}
    usual |= {"tools": [WEATHER], "tool_choice": "none", "temperature": 0, "max_tokens": 50}
    await sdk.chat.completions.create(model="shop", messages=[user("hi")], **usual)
    [body] = model.requests
    assert ("weather" in str(body["tools"]), body["temperature"]) == (False, 0)


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"n": 2}, "n"),
        ({"stop": "\n"}, "stop"),
        ({"logprobs": True}, "logprobs"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"temperature": 3}, "temperature"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools.0.type"),
        ({"tools": [{"type": "function", "function": {"name": "refund"}}]}, "tools"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "{model}/a.png"}}])]}, "messages.0.content.0"),
        ({"messages": [user([{"type": "file", "file": {"file_id": "f"}}])]}, "messages.0.content.0"),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages.0.content.0"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(http, model, given, param):
    body = json.dumps({"model": "shop", "messages": [user("hi")]} | given).replace("{model}", model.url)
    response = await http.post("/v1/chat/completions", json=json.loads(body))
    assert (response.status_code, response.json()["error"]["param"], model.received) == (400, param, [])


async def test_a_call_that_was_required_and_not_made_is_an_error(sdk):
    with pytest.raises(openai.UnprocessableEntityError, match="tool_choice"):
        await sdk.chat.completions.create(model="shop", messages=[user("hi")], tools=[WEATHER], tool_choice=WEATHER)


async def test_a_quiet_stream_is_kept_alive(http, model):
    model.script = [Turn("Hi", hold=(hold := asyncio.Event()))]
    body, lines = {"model": "shop", "messages": [user("hi")], "stream": True}, []
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        async for line in response.aiter_lines():
            lines += [line] if line else []
            if line == ": keepalive":
                hold.set()
    assert lines[-1] == "data: [DONE]"
