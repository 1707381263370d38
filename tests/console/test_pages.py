import re

from playwright.async_api import expect

from runyard.orchestrator.admin.sign_in import sign_in_code
from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import GetAgentRequest, ListTriggersRequest, SaveDraftRequest
from runyard.v1.orchestrator_pb2 import WatchRunRequest
from tests.support.endpoint import Reply
from tests.support.provider import Turn, call


async def test_a_link_signs_in_once_and_leaves_the_address(yard, open_console):
    route = f"code={sign_in_code(yard.mesh.process.tokens)}"
    first = await open_console(yard.mesh.http, route=route)
    await expect(first.field("Message")).to_be_visible()
    assert "code" not in first.page.url
    await first.press("Sign out")
    await first.shows("Sign in to Runyard")
    assert await first.page.evaluate("localStorage.length + sessionStorage.length") == 0
    await first.page.goto(f"{yard.mesh.http}/#{route}")
    await first.shows("That sign-in link did not work")


async def test_a_key_made_here_signs_in_with_its_role_until_it_is_revoked(yard, console, open_console):
    await console.visit("keys")
    await console.press("New key")
    await console.fill({"User": "mia", "Name": "laptop"})
    await console.press("Create")
    secret = await console.field("Secret").input_value()
    await console.press("Close")

    member = await open_console(yard.mesh.http, route="/keys")
    await member.fill({"API key or token": "ry_wrong"})
    await member.press("Sign in")
    await expect(member.page.get_by_role("alert")).to_be_visible()
    await member.fill({"API key or token": f" {secret} "})
    await member.press("Sign in")
    await member.shows("no such page for your role")
    pages = member.page.get_by_role("navigation", name="Pages").get_by_role("link")
    names = ["Chat", "Runs", "Review", "Dashboard", "Agents", "Knowledge", "Tools", "Connections"]
    await expect(pages).to_have_text(names)
    await member.visit("agents")
    await member.shows("assistant")
    await expect(member.button("New agent")).to_have_count(0)

    await console.press("Revoke laptop", "Revoke")
    await console.shows("Revoked")
    await member.visit("runs")
    await member.shows("expired or was revoked")

    await console.visit("audit")
    await console.fill({"Search the log": "mia"})
    await expect(console.page).to_have_url(re.compile("query=mia"))
    assert [event["action"] for event in await console.download("Export")] == ["key.revoke", "key.create"]


async def test_review_sets_unknown_outcomes_apart_and_keeps_owners_from_reviewing(yard, console):
    await yard.publish(Agent(name="clerk", tools=["payout", "ship"]))
    yard.shop.script = [Reply(sever=True)]
    yard.provider.script = [call("ship", order=1), call("payout", amount=5), "Shipped."]
    lost = await yard.waiting_run(agent="clerk", input="Ship it")
    await yard.waiting_run(agent="clerk", input="Pay me")
    await console.visit("review")
    unknown, before = (
        console.page.get_by_role("region", name=name) for name in ("Unknown outcomes", "Before the call")
    )
    await expect(unknown).to_contain_text("ship may already have happened")
    await expect(before).to_contain_text("A reviewer other than the run's owner must decide")
    await expect(console.button("Approve")).to_have_count(0)

    await console.fill({"Note": "Parcel 7 left."})
    await console.press("Already done")
    await expect(unknown).to_contain_text("Already done by root")
    events = [event async for event in yard.mesh.orchestrator.WatchRun(WatchRunRequest(id=lost.run_id))]
    assert [event.tool_finished.result for event in events if event.HasField("tool_finished")] == ["Parcel 7 left."]
    assert len(yard.shop.received) == 1

    await before.get_by_role("link", name="Open run").click()
    await console.press("Cancel run", "Cancel run")
    await console.shows("Cancelled")


async def test_an_agent_is_drafted_validated_published_diffed_and_rolled_back(yard, console):
    page = console.page
    await console.visit("agents")
    await console.press("New agent")
    await console.fill({"Name": "greeter"})
    await console.press("Create draft")
    await console.fill({"Instructions": "Greet in English.", "Tools": "calculater"})
    await page.keyboard.press("Enter")
    await expect(console.field("Tools")).to_have_accessible_description(re.compile("calculater"))
    await console.press("Remove calculater", "Publish")
    await console.fill({"Release notes": "First words"})
    await console.press("Publish")
    await console.shows("Published as version 1")

    await console.fill({"Instructions": "Greet in Norwegian."})
    await console.press("Versions")
    await console.shows("First words")
    await console.press("Definition", "Publish")
    await console.fill({"Release notes": "Goes north"})
    await console.press("Publish")
    await console.shows("Published as version 2")
    await console.press("Versions")
    await expect(page.locator("del")).to_have_text("English.")
    await expect(page.locator("ins")).to_have_text("Norwegian.")
    await console.press("Roll back", "Roll back")
    await expect(page.locator("ins")).to_have_text("English.")
    published = (await yard.mesh.agents.GetAgent(GetAgentRequest(name="greeter"))).published
    assert published == Agent(name="greeter", instructions="Greet in English.", version=3)


async def test_the_editor_changes_only_what_was_edited_and_overwrites_nobody(yard, console):
    agent = Agent(
        name="intricate",
        instructions="Line one\r\n  line two ",
        model=["mock/model", "default"],
        model_settings={"temperature": 0, "effort": "low"},
        tools=["calculator"],
        context={"history_window": 0, "use_memory": False, "query": "a\nb"},
        strategy="graph",
        graph={
            "nodes": [{"id": "ask", "approval": "Go?", "max_visits": 2}, {"id": "sum", "tool": "calculator"}],
            "edges": [{"from": "ask", "to": "sum", "when": "true"}, {"from": "sum", "to": "sum"}],
        },
        input_schema_json='{"const":   9007199254740993}',
        limits={"max_tool_calls": 0, "max_total_tokens": 2**53 + 1, "max_cost_usd": 1e-7, "timeout": {"nanos": 5}},
        access="member",
        examples=[{"name": "one", "input": "x", "contains": [" a, b "]}],
    )
    await yard.mesh.agents.SaveDraft(SaveDraftRequest(agent=agent))
    await console.visit("agents/intricate")
    await expect(console.page.get_by_role("img", name="Flow: ask to sum true")).to_be_visible()
    await console.fill({"Description": "Mine", "Model steps": "4"})
    await console.press("Save draft")
    await console.shows("Draft saved")
    entry = await yard.mesh.agents.GetAgent(GetAgentRequest(name="intricate"))
    agent.description, agent.limits.max_steps = "Mine", 4
    assert entry.draft == agent

    await console.fill({"Description": "Mine again", "Model steps": "5"})
    agent.description = "Theirs"
    await yard.mesh.agents.SaveDraft(SaveDraftRequest(agent=agent, etag=entry.etag))
    await console.press("Save draft")
    await console.shows("Someone else has changed this agent")
    await expect(console.field("Description")).to_have_value("Mine again")
    await console.press("Undo edits")
    await expect(console.field("Description")).to_have_value("Theirs")
    await expect(console.field("Model steps")).to_have_value("4")


async def test_a_run_shows_its_members_and_failover_and_is_exported_replayed_and_compared(yard, console):
    page = console.page
    await yard.publish(Agent(name="poet", model=["sturdy"]), Agent(name="duo", strategy="sequential", members=["poet"]))
    yard.provider.script = [Turn(status=503), "Roses are red", "Roses are blue"]
    run = await yard.mesh.run("A poem, please", agent="duo")
    await console.visit("runs")
    await console.fill({"Search input or id": "a poem"})
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.get_by_role("link", name="A poem, please").click()
    await expect(page.locator(".step .clip")).to_contain_text(["poet", "mock/model", "mock/flaky failed"])
    assert (await console.download("Export"))["events"][-1]["runFinished"]["run"]["id"] == run.id

    await console.press("Replay", "Replay")
    await console.shows("Roses are blue")
    await page.get_by_role("link", name="Compare with the original").click()
    await expect(page.get_by_role("row", name="Output").locator("del, ins")).to_have_text(["red", "blue"])
    await console.visit("providers")
    await expect(page.get_by_role("row", name="mock/flaky")).to_contain_text("Resting")
    await console.visit("dashboard")
    await console.shows("duo 1 run", "of 1,000 left")


async def test_triggers_are_made_edited_and_deleted(yard, console):
    await console.visit("triggers")
    await console.press("New trigger")
    await console.fill({"Name": "nightly", "Agent": "assistant", "Input": "Report", "Cron": "61 * * * *"})
    await console.press("Create")
    await expect(console.page.get_by_role("alert")).to_contain_text("Cron: '61 * * * *' is not cron")
    await console.fill({"Cron": "0 6 1 1 *", "Time zone": "Europe/Oslo"})
    await console.press("Create")
    await console.shows("0 6 1 1 * Europe/Oslo")

    await console.press("Edit nightly")
    await console.field("Fired by").select_option("webhook")
    await console.press("Save")
    await expect(console.field("Secret")).to_have_value(re.compile("^whsec_"))
    [status] = (await yard.mesh.agents.ListTriggers(ListTriggersRequest())).triggers
    assert (status.trigger.input, status.trigger.WhichOneof("source")) == ("Report", "webhook")
    await console.press("Close", "Delete nightly", "Delete")
    await console.shows("No triggers yet")
