"""From a bad answer to a better version: ratings, filters, cases, tests and rollouts."""

import asyncio
import json
import os
import re
import sys

from playwright.async_api import expect

from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import GetAgentRequest
from runyard.v1.orchestrator_pb2 import GetRunRequest, ListRunsRequest, RateRunRequest
from runyard.v1.run_pb2 import Rating
from tests.support.provider import Turn


def answer(body):
    """The agent knows the period only if it is told, and the judge likes answers that give it."""
    said = json.dumps(body["messages"])
    if "You score" in said:
        return json.dumps({"reason": "It names the period.", "score": 5 if "30 days" in said else 1})
    return "Within 30 days." if "30 days" in said else "No idea."


async def lists(console, *inputs):
    await expect(console.page.locator("td.main a.clamp")).to_have_text(list(inputs))


def figure(console, name):
    return console.page.locator(".sides tr", has=console.page.get_by_role("rowheader", name=name)).locator("td")


async def test_a_rating_is_given_in_chat_and_taken_back_on_the_run(yard, console):
    yard.provider.script = answer
    await console.say("Can I return it?")
    await console.press("Bad answer", "Comment on this answer")
    await console.fill({"Comment": "It is 30 days"})
    await console.press("Save")
    for _ in ("live", "stored"):
        await expect(console.button("Bad answer")).to_have_attribute("aria-pressed", "true")
        await expect(console.page.locator("q")).to_have_text("It is 30 days")
        await console.page.reload()
    [run] = (await yard.mesh.orchestrator.ListRuns(ListRunsRequest(rating="RATING_BAD"))).runs
    await console.visit(f"runs/{run.id}")
    await console.shows("Timeline", "It is 30 days")
    await console.press("Bad answer")
    await expect(console.page.locator("q")).to_have_count(0)
    assert (await yard.mesh.orchestrator.GetRun(GetRunRequest(id=run.id))).rating == Rating.RATING_UNSPECIFIED


async def test_runs_are_filtered_by_label_rating_and_version(yard, console):
    yard.provider.script = answer
    await yard.publish(Agent(name="finder"))
    old = await yard.mesh.run("Old", agent="finder", labels={"region": "eu", "a&b": "c=d"})
    await yard.publish(Agent(name="finder", instructions="Changed"))
    await yard.mesh.run("New", agent="finder", labels={"region": "eu"})
    await yard.mesh.run("Far", agent="finder", labels={"region": "us"})
    await yard.mesh.orchestrator.RateRun(RateRunRequest(id=old.id, rating="RATING_GOOD"))
    await console.visit("runs?agent=finder")
    await console.field("Label").fill("region = eu")
    await console.page.keyboard.press("Enter")
    await lists(console, "New", "Old")
    await console.field("Version").select_option(label="Version 2")
    await lists(console, "New")
    await console.press("Remove region=eu")
    await lists(console, "Far", "New")
    await console.field("Agent").select_option(label="Any agent")
    await console.field("Rating").select_option(label="Rated good")
    await lists(console, "Old")
    await console.page.get_by_role("link", name="a&b=c=d").click()
    await expect(console.button("Remove a&b=c=d")).to_be_visible()
    await lists(console, "Old")


async def test_an_author_makes_a_case_fixes_the_agent_and_compares_tests(yard, open_console):
    yard.provider.script = answer
    await yard.publish(Agent(name="desk"))
    author = await yard.mesh.user("ci", role="author")
    run = await author.run("How long do I have?", agent="desk")
    console = await open_console(yard.mesh.http, author.key, f"/runs/{run.id}")
    await console.press("Save as case")
    await console.fill({"Name": "period", "Conditions": "output !=", "Judge": "Gives the period"})
    await console.press("Save case")
    await expect(console.page.get_by_role("alert")).to_contain_text("Conditions:")
    await console.press("Remove output !=", "Save case")
    await console.shows("With its history and tool results", "Gives the period")
    await console.press("Test", "Start test")
    await console.shows("0 passed, 1 failed")

    await console.visit("agents/desk")
    await console.fill({"Instructions": "Returns take 30 days."})
    await console.press("Test")
    await expect(console.field("Baseline")).to_have_value("desk@1")
    await console.press("Start test")
    await console.shows("No case regressed.", "1 case better, 0 worse")
    await expect(figure(console, "Runs passed")).to_have_text(["0 of 1", "1 of 1", "+100 points Within the noise"])
    await console.page.locator("summary", has_text="Better").click()
    await console.shows("Model-labelled 1 of 5", "Model-labelled 5 of 5", "Within 30 days.")

    await console.visit("agents/desk?tab=tests")
    boxes = console.page.get_by_role("checkbox")
    await expect(boxes).to_have_count(2)
    for box in await boxes.all():
        await box.check()
    await console.press("Compare")
    await console.shows("desk@1, in another test", "1 case better")
    await console.visit("agents/desk?tab=cases")
    await console.press("Delete period", "Delete")
    await console.shows("No cases yet")


async def test_a_test_shows_its_progress_and_is_cancelled(yard, console):
    yard.provider.script = ["Quick.", Turn("Slow", hold=asyncio.Event())]
    await yard.publish(Agent(name="slow", examples=[{"name": "greets", "input": "Hello"}]))
    await console.visit("agents/slow")
    await console.press("Test")
    await console.fill({"Repeats": "2"})
    await console.press("Start test")
    await console.shows("1 of 2 runs done")
    await console.press("Cancel test", "Cancel test")
    await console.shows("Cancelled", "1 of 1")


async def test_a_rollout_is_begun_compared_changed_undone_and_finished(yard, console):
    async def roll_out(instructions):
        await console.visit("agents/shop")
        await expect(console.field("Instructions")).to_have_value("First")
        await console.fill({"Instructions": instructions})
        await console.press("Publish")
        await console.fill({"Share of new conversations, in %": "0"})
        await console.press("Publish")
        await console.shows("gets 0% of new conversations")

    async def end(action):
        await console.press(action, action)
        await expect(console.button(action)).to_have_count(0)
        entry = await yard.mesh.agents.GetAgent(GetAgentRequest(name="shop"))
        assert not entry.HasField("rollout")
        return entry.published.instructions

    yard.provider.script = ["Fine.", "Poor.", Turn(status=400)]
    await yard.publish(Agent(name="shop", instructions="First"))
    await roll_out("Second")
    await yard.mesh.run("On the stable one", agent="shop")
    await console.visit("dashboard")
    await console.press("Change share")
    await console.fill({"Share of new conversations, in %": "100"})
    await console.press("Change share")
    await console.shows("Version 2 gets 100%")
    poor = await yard.mesh.run("Answered poorly", agent="shop")
    await yard.mesh.run("Not answered", agent="shop")
    await yard.mesh.orchestrator.RateRun(RateRunRequest(id=poor.id, rating="RATING_BAD"))
    await console.page.reload()
    await expect(figure(console, "Success rate")).to_have_text(["100%", "50%"])
    await expect(figure(console, "Rated bad")).to_have_text(["0", "1"])
    for name, side, run in [
        ("Rated bad", 1, "Answered poorly"),
        ("Failed", 1, "Not answered"),
        ("Mean cost", 0, "On the stable one"),
    ]:
        await figure(console, name).nth(side).get_by_role("link").click()
        await lists(console, run)
        await console.page.go_back()
    assert await end("Undo") == "First"
    await roll_out("Third")
    assert await end("Finish") == "Third"


async def test_a_member_is_shown_how_to_call_an_agent_and_cannot_change_it(yard, open_console):
    yard.provider.script = answer
    await yard.publish(Agent(name="callee", instructions="30 days"))
    member = await yard.mesh.user("mia")
    console = await open_console(yard.mesh.http, member.key, "/agents/callee?tab=call")
    await expect(console.page.locator(".tabs button")).to_have_text(["Definition", "Versions", "Call"])
    await expect(console.button("Test")).to_have_count(0)
    programs = console.page.locator("pre")
    paths = ["/v1", "/mcp", "/a2a/callee", "/agui/callee"]
    await expect(programs).to_have_text([re.compile(re.escape(f'"{yard.mesh.http}{path}"')) for path in paths])
    # The last one is JavaScript.
    python = "\n".join((await programs.all_text_contents())[:3])
    environment = os.environ | {"RUNYARD_API_KEY": member.key, "NO_PROXY": "127.0.0.1"}
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", python, env=environment, stdout=asyncio.subprocess.PIPE
    )
    assert (await child.communicate())[0].decode().splitlines() == ["Within 30 days."] * 4
