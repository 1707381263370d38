"""Talking to a run: each kind of wait, edited arguments and messages."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from runyard.v1.agent_pb2 import Agent
from tests.console.support import running_yard
from tests.support.long_tasks import summarising
from tests.support.provider import Turn, call
from tests.support.runs import all_events, create, of_kind
from tests.tool.test_questions import asking


@pytest.fixture(scope="module")
async def yard(tmp_path_factory):
    more = {"more_tools": asking("new", approval="none"), "credentials": {"shop": {"kind": "caller"}}}
    async with running_yard(tmp_path_factory.mktemp("data"), **more) as running:
        yield running


@pytest.fixture(scope="module", autouse=True)
async def agents(yard):
    courier = Agent(name="courier", tools=["ask_user", "sleep", "wait_for_event", "refund", "orders", "air.*"])
    await yard.publish(courier, Agent(name="terse", strategy="single"))


def last_heard(yard):
    return yard.provider.requests[-1]["messages"][-1]["content"]


async def test_questions_an_event_and_a_sleep(yard, console):
    yard.provider.script = [
        call("ask_user", question="Where to?"),
        call("ask_user", question="How fast?", options=["Slow", "Fast"]),
        call("ask_user", question="Your age?"),
        call("wait_for_event", name="delivered"),
        call("sleep", seconds=86400),
        "Awake.",
    ]
    await console.chat_with("courier", "Send a parcel")
    await console.fill({"Your answer": "42"})
    await console.press("Answer")
    await console.field("Fast").check()
    assert last_heard(yard) == "42"
    await console.press("Answer")
    await console.shows("Your age?")
    assert last_heard(yard) == "Fast"
    await console.press("Decline")
    await console.fill({"Data": '{"id": 9007199254740993}'})
    assert "declined" in last_heard(yard)
    await console.press("Send event")
    await console.shows("Wakes")
    assert json.loads(last_heard(yard))["data"] == {"id": 9007199254740993}
    await console.say("Wake up")
    await console.shows("Awake.")
    for _ in ("live", "stored"):
        await console.shows("Answered by root", "Declined by root", "Sent by root", "Closed by a message", "Awake.")
        await expect(console.page.locator(".question")).to_have_text(["You: Send a parcel", "Wake up"])
        await console.page.reload()
    await console.page.get_by_role("link", name="View run").click()
    await console.shows("The event delivered", "Message from root")


async def test_edited_arguments_are_checked_and_the_rest_stay_exact(yard, console):
    yard.provider.script = [call("refund", order=9007199254740993, amount=90), "Refunded."]
    await console.chat_with("courier", "Refund me")
    await console.shows(f"{yard.shop.url}/refund")
    await console.press("Edit arguments")
    await console.fill({"Amount": "500"})
    await console.press("Approve as edited")
    await expect(console.page.get_by_role("alert")).to_contain_text(re.compile("amount.*100"))
    await console.fill({"Amount": "40"})
    await console.press("Approve as edited")
    await console.shows("Edited and approved by root", "Refunded.")
    assert yard.shop.arguments == [{"order": 9007199254740993, "amount": 40}]


async def test_a_refused_message_keeps_its_text(yard, console):
    hold = asyncio.Event()
    yard.provider.script = [Turn("Thinking aloud", hold=hold)]
    await console.chat_with("terse", "Go")
    await console.shows("Thinking aloud")
    await console.say("And hurry")
    await expect(console.page.get_by_role("alert")).to_be_visible()
    await expect(console.field("Message")).to_have_value("And hurry")
    hold.set()


async def test_a_callers_tool_is_answered_on_the_runs_page(yard, console):
    yard.provider.script = [call("locate", parcel=7), "Found."]
    run = await create(yard.mesh, "Find it", agent="courier", caller_tools=[{"name": "locate"}])
    await console.visit(f"runs/{run.id}")
    await console.fill({"Result": "In Oslo"})
    await console.press("Send result")
    await console.shows("Found.")
    assert last_heard(yard) == "In Oslo"


async def test_a_servers_question_is_a_form_that_is_refused_by_field(yard, console, tmp_path):
    yard.provider.script = [call("air_book", file=str(tmp_path / "seats")), "Booked."]
    await console.chat_with("courier", "Book a flight")
    await console.fill({"Row": "aisle"})
    await console.press("Answer")
    await expect(console.field("Row")).to_have_accessible_description(re.compile("integer"))
    await console.fill({"Row": "12"})
    await console.press("Answer")
    await console.shows("coming back")
    await console.press("Decline")
    await console.shows("Booked.")
    assert (tmp_path / "seats").read_text() == "12 decline\n"


async def test_a_card_that_takes_anothers_place_takes_no_tap_that_was_meant_for_it(yard, console):
    yard.shop.received.clear()
    yard.provider.script = [Turn(calls=[("refund", {"amount": 1}), ("refund", {"amount": 2})]), "Noted."]
    await console.chat_with("courier", "Refund both")
    await expect(console.button("Approve")).to_have_count(2)
    await expect(console.button("Approve").last).to_be_enabled()
    # The second tap comes as soon as the first card has gone.
    await console.page.evaluate("""() => new Promise(tapped => {
        const buttons = () => [...document.querySelectorAll("article button.primary")];
        new MutationObserver((_, observer) => {
            if (buttons().length !== 1) return;
            observer.disconnect();
            tapped(buttons()[0].click());
        }).observe(document.body, {childList: true, subtree: true});
        buttons()[0].click();
    })""")
    await console.say("Not the other")
    await console.shows("Approved by root", "Closed by a message", "Noted.")
    assert len(yard.shop.received) <= 1


async def test_a_summary_shows_on_the_runs_page(yard, console):
    await yard.publish(Agent(name="brief", context={"history_window": 2}))
    yard.provider.script = summarising(lambda _: "Yes.")
    runs = [await yard.mesh.run(f"FACT-{number}", agent="brief", conversation_id="long") for number in range(4)]
    logs = [await all_events(yard.mesh, run) for run in runs]
    run_id = next(log[0].run_id for log in logs if of_kind(log, "context_compacted"))
    await console.visit(f"runs/{run_id}")
    await console.page.get_by_text("Summary of").first.click()
    await console.shows("So far: FACT-0")


async def test_a_token_reaches_its_tool_and_is_never_shown(yard, console):
    yard.provider.script = [call("orders"), "Listed."]
    await console.chat_with("courier", "List my orders")
    await expect(console.field("Token")).to_have_attribute("type", "password")
    await console.fill({"Token": " made-up-token-123 "})
    await console.press("Use token")
    await console.shows("Listed.")
    assert yard.shop.received[-1].headers["authorization"] == "Bearer made-up-token-123"
    await console.page.get_by_text("Answered by root").click()
    kept = await console.page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    assert "made-up-token" not in await console.page.content() + kept
