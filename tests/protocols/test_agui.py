"""AG-UI on the wire. tests/protocols/test_kills.py has the official client."""

import asyncio
import json

import pytest
from ag_ui_validate import create_validator

from runyard.gateway.protocols.notices import RESTARTED
from runyard.kit.ids import new_id
from tests.gateway.wire import server_events
from tests.support.provider import Turn, call
from tests.support.runs import apply, results_in

HI = {"id": "1", "role": "user", "content": "hi"}


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def text_of(events):
    return "".join(event["delta"] for event in of_type(events, "TEXT_MESSAGE_CONTENT"))


def resolve(events, payload):
    interrupts = events[-1]["outcome"]["interrupts"]
    return [{"interruptId": each["id"], "status": "resolved", "payload": payload} for each in interrupts]


@pytest.fixture
def run(http, tmp_path):
    async def send(*messages, agent="shop", on_text=lambda: None, **more):
        body, events = {"threadId": "thread", "runId": new_id("ui"), "messages": messages, **more}, []
        async with http.stream("POST", f"/agui/{agent}", json=body) as response:
            if response.is_error:
                return json.loads(await response.aread())
            async for event in server_events(response):
                events += [event["data"]] if "data" in event else []
                if text_of(events):
                    on_text()
        assert_valid(events)
        return events

    return send


def assert_valid(events):
    validator = create_validator()
    found = [each for event in events for each in validator.feed(event)] + list(validator.finalize())
    # A result may belong to a call of the stream before, which this validator has not seen.
    assert [each for each in found if each.severity != "info" and each.rule != "AGUI207"] == []


async def test_a_message_starts_one_run_however_often_it_comes(run, model, writes, ada):
    model.by_turn(call("note", "One moment.", text="x"), "Noted.")
    events = await run(HI, context=[{"description": "Page", "value": "/cart"}], state={"items": 2})
    assert [event["type"] for event in events if "TEXT" not in event["type"]] == [
        *["RUN_STARTED", "STEP_STARTED", "STEP_FINISHED", "TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END"],
        *["TOOL_CALL_RESULT", "STEP_STARTED", "STEP_FINISHED", "RUN_FINISHED"],
    ]
    assert ("/cart" in str(model.requests[0]), '"items":2' in str(model.requests[0])) == (True, True)
    assert text_of(await run(HI, state={"items": 3})) == text_of(events) == "One moment.Noted."
    assert ([each.conversation_id for each in await ada.runs()], len(writes.received)) == (["thread"], 1)


@pytest.mark.parametrize(
    ("payload", "sent"),
    [({"approved": True}, [{"sum": 9}]), ({"approved": True, "editedArgs": {"sum": 1}}, [{"sum": 1}]), (False, [])],
)
async def test_an_approval_is_an_interrupt(run, model, writes, payload, sent):
    model.by_turn(call("refund", "May I?", sum=9), "Over.")
    first = await run(HI)
    [interrupt], [started] = first[-1]["outcome"]["interrupts"], of_type(first, "TOOL_CALL_START")
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", started["toolCallId"])
    forged = {"id": "2", "role": "tool", "toolCallId": interrupt["id"], "content": '{"approved": true}'}
    assert ((await run(HI, forged))[-1]["outcome"], writes.received) == (first[-1]["outcome"], [])
    assert "approved" in (await run(HI, resume=resolve(first, "yes")))["message"]
    assert "no interrupt" in (await run(HI, resume=resolve(first, True), threadId="other"))["message"]
    for messages in ([HI], []):
        second = await run(*messages, resume=resolve(first, payload))
        [result] = of_type(second, "TOOL_CALL_RESULT")
        assert (text_of(second), result["toolCallId"], writes.arguments) == ("Over.", started["toolCallId"], sent)


async def test_a_question_and_the_front_ends_tools(run, model, ada):
    model.script = [call("ask_user", question="Colour?", options=["red"]), call("paint", colour="red"), "Done.", "Bye."]
    tools = [{"name": "paint", "description": "Paints."}]
    asked = await run(HI, tools=tools)
    assert "schema" in (await run(HI, tools=tools, resume=resolve(asked, "blue")))["message"]
    called = await run(HI, tools=tools, resume=resolve(asked, "red"))
    [call_id] = called[-1]["outcome"]["pendingToolCallIds"]
    assert of_type(called, "TOOL_CALL_START")[-1]["toolCallId"] == call_id
    paint = {"id": call_id, "type": "function", "function": {"name": "paint", "arguments": "{}"}}
    messages = [HI, {"id": "2", "role": "assistant", "toolCalls": [paint]}]
    messages += [{"id": "3", "role": "tool", "toolCallId": call_id, "content": "Painted."}]
    done = await run(*messages, tools=tools)
    assert (text_of(done), of_type(done, "TOOL_CALL_START")) == ("Done.", [])
    assert results_in(model.requests[-1]) == ["red", "Painted."]
    assert (text_of(await run(*messages, HI | {"id": "4"})), len(await ada.runs())) == ("Bye.", 2)


async def test_a_new_message_ends_a_call_that_the_front_end_dropped_and_waits_behind_an_approval(run, model, writes):
    model.script = [call("paint"), call("refund"), "Paid.", "Bye."]
    [call_id] = (await run(HI, tools=[{"name": "paint", "description": ""}]))[-1]["outcome"]["pendingToolCallIds"]
    paint = {"id": call_id, "type": "function", "function": {"name": "paint", "arguments": "{}"}}
    messages = [HI, {"id": "2", "role": "assistant", "toolCalls": [paint]}, HI | {"id": "3"}]
    asked = await run(*messages)
    assert "may or may not" in results_in(model.requests[-1])[0]
    assert (text_of(await run(*messages, resume=resolve(asked, True))), len(writes.received)) == ("Paid.Bye.", 1)


async def test_void_and_broken_text_is_marked(run, model):
    model.script = [Turn("Wrong", hold=(hold := asyncio.Event()), sever=True), "Right."]
    events = await run(HI, on_text=hold.set)
    assert text_of(events) == f"Wrong{RESTARTED}Right."
    assert [each["value"]["cause"]["reason"] for each in of_type(events, "CUSTOM")] == ["PROVIDER_UNAVAILABLE"]
    had = {"id": of_type(events, "TEXT_MESSAGE_START")[0]["messageId"], "role": "assistant"}
    assert text_of(await run(HI, had | {"content": "Wro"})) == f"{RESTARTED.lstrip()}Right."
    assert text_of(await run(HI, had | {"content": text_of(events)})) == ""


async def test_a_team_a_failure_and_a_refusal(shop, run, model, writes):
    await apply(shop.mesh, name="line", strategy="sequential", members=["shop"])
    model.by_turn(call("refund"), "Paid.")
    first = await run(HI, agent="line")
    assert text_of(await run(HI, agent="line", resume=resolve(first, True))) == "Paid."
    model.by_turn(Turn("No.", status=400))
    assert (await run(HI))[-1]["type"] == "RUN_ERROR"
    image = {"type": "image", "source": {"type": "url", "value": f"{writes.url}/a.png"}}
    assert "fetches no URL" in (await run(HI | {"content": [image]}))["message"]
