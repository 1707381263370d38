"""A chat's user who stops an answer, and writes again while its run goes on."""

import asyncio

from tests.protocols.test_chat import WEATHER, user
from tests.support.mesh import eventually
from tests.support.provider import Turn, call
from tests.support.runs import of_kind, until, watch


async def test_the_message_steers_the_run_once_and_the_conversation_goes_on(sdk, model, writes, ada):
    async def say(*messages, retries="0"):
        headers = {"x-stainless-retry-count": retries}
        done = await sdk.chat.completions.create(model="shop", messages=messages, extra_headers=headers)
        return done.choices[0].message.content

    hold = asyncio.Event()
    model.script = [Turn("Noting one.", [("note", {"n": 1})], hold=hold), call("note", n=2), "Noted two.", "Yes."]
    async with await sdk.chat.completions.create(model="shop", messages=[user("Note one.")], stream=True):
        await eventually(lambda: model.requests)
    [run], said = await ada.runs(), [user("Note one."), {"role": "assistant", "content": "Noting"}, user("No, two.")]
    answer = asyncio.create_task(say(*said))
    assert of_kind(await until(watch(ada, run), "run_steered"), "run_steered")[0].input == "No, two."
    hold.set()
    assert [await answer, await say(*said, retries="1")] == ["Noted two."] * 2
    assert (writes.arguments, len(await ada.runs())) == ([{"n": 2}], 1)
    assert await say(*said, {"role": "assistant", "content": "Noted two."}, user("Sure?")) == "Yes."
    assert {each.conversation_id for each in await ada.runs()} == {run.conversation_id}


async def test_a_call_that_the_user_moved_on_from_is_not_handed_out_again(sdk, model):
    model.script, asked = [call("weather"), "As you wish."], {"model": "shop", "tools": [WEATHER]}
    await sdk.chat.completions.create(messages=[user("Weather?")], **asked)
    done = await sdk.chat.completions.create(messages=[user("Weather?"), user("Never mind.")], **asked)
    assert (done.choices[0].message.content, done.choices[0].message.tool_calls) == ("As you wish.", None)
