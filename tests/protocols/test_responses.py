"""The Responses API, through the official client."""

import asyncio

import openai
import pydantic
import pytest

from runyard.gateway.protocols.notices import RESTARTED, UNHEARD
from tests.retrieval.calls import ingest
from tests.support.mesh import eventually
from tests.support.provider import Turn, call
from tests.support.runs import apply, decide, pending, results_in

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


def text_of(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


@pytest.fixture(params=["whole", "streamed", "background"])
def respond(sdk, request):
    async def send(input, after=None, **more):
        more |= {"model": "shop", "input": input, "previous_response_id": after and after.id}
        if request.param == "whole":
            return await sdk.responses.create(**more)
        async with sdk.responses.stream(background=request.param == "background", **more) as stream:
            return await stream.get_final_response()

    return send


async def settled(sdk, response):
    async def check():
        now = await sdk.responses.retrieve(response.id)
        return now.status not in ("queued", "in_progress") and now

    return await eventually(check)


async def test_a_chain_of_calls_questions_and_turns_reads_the_same_later(respond, sdk, model, ada):
    both = Turn("Looking.", [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})])
    model.script = [both, call("ask_user", question="Which?"), "Go to Rome.", "You are welcome."]
    first = await respond("Where to?", tools=[WEATHER])
    assert [item.type for item in first.output] == ["message", "function_call", "function_call"]
    outputs = [{"type": "function_call_output", "call_id": item.call_id, "output": "Sun"} for item in first.output[1:]]
    second, again = await respond(outputs, first), await respond(outputs, first)
    assert (second.output_text.startswith("Which?"), again.id) == (True, second.id)
    third, again = await respond("The warmer.", second), await respond("The warmer.", second)
    assert (third.output_text, again.id, third.usage.total_tokens) == ("Go to Rome.", third.id, 15)
    fourth = await respond([{"role": "user", "content": text} for text in ("Fine.", "Thanks.")], third)
    assert model.requests[-1]["messages"][-1]["content"] == "Fine.\n\nThanks."
    assert (results_in(model.requests[-1]), len(await ada.runs())) == (["Sun", "Sun", "The warmer."], 2)
    for made in (first, second, third, fourth):
        read = await sdk.responses.retrieve(made.id)
        assert (read.output_text, [item.id for item in read.output]) == (made.output_text, [i.id for i in made.output])
    with pytest.raises(openai.BadRequestError, match="no call"):
        await respond(outputs, fourth)


async def test_a_client_that_keeps_the_history_sends_items_back(sdk, model, ada):
    model.script, items = [call("weather"), "Mild.", "Yes."], [{"role": "user", "content": "hi"}]
    asked = {"model": "shop", "tools": [WEATHER], "store": False, "include": ["reasoning.encrypted_content"]}
    items += (await sdk.responses.create(input=items, **asked)).output
    items += [{"type": "function_call_output", "call_id": items[-1].call_id, "output": "Sun"}]
    items += (await sdk.responses.create(input=items, **asked)).output
    done = await sdk.responses.create(input=[*items, {"role": "user", "content": "Sure?"}], **asked)
    assert (done.output_text, len({run.conversation_id for run in await ada.runs()})) == ("Yes.", 1)


async def test_a_chain_remembers_the_history_that_it_began_with(sdk, model):
    said = [("user", "I am Alice."), ("assistant", "Hello."), ("user", "Well?")]
    first = await sdk.responses.create(model="shop", input=[{"role": role, "content": text} for role, text in said])
    await sdk.responses.create(model="shop", input="Who am I?", previous_response_id=first.id)
    assert [(each["role"], each["content"]) for each in model.requests[-1]["messages"][1:4]] == said


async def test_an_approval_ends_a_response_and_only_holds_up_a_background_one(sdk, model, writes, ada):
    model.by_turn(call("refund"), "Paid.")
    told = await sdk.responses.create(model="shop", input="Refund me.")
    still = await sdk.responses.create(model="shop", input="Well?", previous_response_id=told.id)
    assert ("approval" in told.output_text, still.output_text, len(await ada.runs())) == (
        True,
        told.output_text + UNHEARD,
        1,
    )
    later = await sdk.responses.create(model="shop", input="And this.", background=True)

    async def waits():
        now = await sdk.responses.retrieve(later.id)
        return "approval" in now.output_text and now.status

    assert await eventually(waits) == "in_progress"
    for run in await ada.runs():
        await decide(ada, *await pending(ada, run))
    assert ((await settled(sdk, later)).output_text, (await settled(sdk, told)).output_text) == ("Paid.", "Paid.")
    assert len(writes.received) == 2


async def test_a_background_stream_can_be_rejoined_after_any_event(sdk, model, writes, ada):
    model.script = [call("refund", "Let me see."), Turn(["It i", "s pa", "id, internationalisation!"], pace=0.02)]
    live = []
    async for event in await sdk.responses.create(model="shop", input="hi", background=True, stream=True):
        live.append(event)
        if event.type == "response.output_text.done" and "approval" in event.text:
            await decide(ada, *await pending(ada, *await ada.runs()))
    assert [event.sequence_number for event in live] == list(range(len(live)))
    assert live[-1].response.output_text == "It is paid, internationalisation!"
    for after in range(1, len(live) - 1, 3):
        rest = [
            each async for each in await sdk.responses.retrieve(live[0].response.id, stream=True, starting_after=after)
        ]
        assert (rest[:-1], rest[-1].sequence_number) == (live[after + 1 : -1], len(live) - 1)


async def test_one_who_rejoins_is_told_that_the_text_they_saw_is_void(sdk, model):
    model.script = [Turn("Wrong and wrong ", hold=(hold := asyncio.Event()), sever=True), "Right."]
    async with await sdk.responses.create(model="shop", input="hi", background=True, stream=True) as stream:
        seen = [await anext(stream) for _ in range(6)]
    hold.set()
    done = await settled(sdk, seen[0].response)
    rest = [each async for each in await sdk.responses.retrieve(done.id, stream=True, starting_after=5)]
    assert (text_of(seen + rest), done.output_text) == (f"Wrong and {RESTARTED}Right.", "Right.")


async def test_cancelling_and_failing(sdk, model):
    model.script = [Turn("Hm", hold=asyncio.Event()), Turn("No.", status=400)]
    slow = await sdk.responses.create(model="shop", input="hi", background=True, metadata={"order": "7"})
    await eventually(lambda: model.received)
    cancelled = await sdk.responses.cancel(slow.id)
    assert (cancelled.status, cancelled.metadata) == ("cancelled", {"order": "7"})
    *_, last = [event async for event in await sdk.responses.create(model="shop", input="hi", stream=True)]
    assert (last.type, (await sdk.responses.retrieve(last.response.id)).status) == ("response.failed", "failed")


async def test_structured_output_and_a_cut_answer(sdk, model):
    class Count(pydantic.BaseModel):
        count: int

    model.script = ['Here: {"count": 3}', Turn("Once upon", finish="length")]
    async with sdk.responses.stream(model="shop", input="hi", text_format=Count) as stream:
        assert (await stream.get_final_response()).output_parsed == Count(count=3)
    cut = await sdk.responses.create(model="shop", input="A tale.", max_output_tokens=2)
    assert (cut.status, cut.output_text) == ("incomplete", "Once upon")


async def test_citations_are_annotations(shop, ada, sdk, model):
    await ingest(ada, "returns.md", "Returns take thirty days.", "manual")
    await apply(shop.mesh, name="reader", context={"collections": ["manual"]})
    model.by_turn("Thirty days [1].")
    [cited] = (await sdk.responses.create(model="reader", input="Returns take?")).output[0].content[0].annotations
    chat = await sdk.chat.completions.create(model="reader", messages=[{"role": "user", "content": "Returns take?"}])
    for each in (cited, chat.choices[0].message.annotations[0].url_citation):
        assert (each.title, each.start_index, each.end_index) == ("returns.md", 12, 15)


async def test_a_delay_is_a_comment_in_the_stream(http, model):
    model.script = [Turn("melting\n\ndata: {}", status=500), "Back."]
    reply = await http.post("/v1/responses", json={"model": "shop", "input": "hi", "stream": True})
    [comment] = [line for line in reply.text.splitlines() if "melting" in line]
    assert (comment.startswith(": Waiting for a provider until 20"), "Back." in reply.text) == (True, True)
