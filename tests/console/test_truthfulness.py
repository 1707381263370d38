"""The screen keeps what was set, and says what happened."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from runyard.v1.admin_pb2 import CreateApiKeyRequest
from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import GetAgentRequest
from runyard.v1.retrieval_pb2 import ShareCollectionRequest
from runyard.v1.run_pb2 import Run
from tests.support.endpoint import Reply
from tests.support.mesh import Stubs
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, decide, finished, reaches


@pytest.fixture(scope="module", autouse=True)
async def agents(yard):
    await yard.publish(Agent(name="clerk", tools=["refund", "ship"]))


async def test_a_draft_its_guards_and_a_held_back_call_outlive_a_reload(yard, console):
    yard.provider.script = [call("ship", order=1), "Held."]
    await console.visit("chat?agent=clerk")
    await console.press("Options")
    for guard in ("Redact personal data", "Hold back writes"):
        await console.field(guard).check()
    await console.fill({"Message": "Ship it"})
    await console.page.reload()
    await console.press("Send")
    for _ in ("live", "stored"):
        await console.shows("Held back", "Held.", "Redacting", "Holding back writes")
        await console.page.reload()
    assert yard.shop.received == []


async def test_unknown_and_skipped_calls_look_the_same_after_a_reload_on_a_phone(yard, open_console):
    console = await open_console(yard.mesh.http, yard.mesh.key, viewport={"width": 360, "height": 740})
    yard.shop.script = [Reply(sever=True)]
    yard.provider.script = [call("ship", order=2), call("refund", amount=5), '{"order_state": "open"}']
    await console.chat_with("clerk", "Ship and refund")
    for title in ("Outcome unknown: ship", "Approval: refund"):
        await console.page.get_by_role("article", name=title).get_by_role("button", name="Skip").click()
    for _ in ("live", "stored"):
        await expect(console.page.get_by_role("alert")).to_contain_text("1 call may or may not have taken effect")
        await expect(console.page.locator("summary:has(code) .badge")).to_have_text(["Outcome unknown", "Skipped"])
        await expect(console.page.locator(".members dt")).to_have_text("Order state")
        await console.page.reload()
    await console.visit("runs")
    await console.shows("Succeeded Outcome unknown")


async def test_a_conversation_is_deleted_with_its_unfinished_run(yard, console):
    yard.provider.script = [Turn("On and on", hold=asyncio.Event())]
    await console.say("Forget this")
    await console.shows("On and on")
    await console.press("Delete conversation", "Delete")
    await console.shows("What should an agent do?")
    await console.page.reload()
    await console.shows("Ship it")
    await expect(console.page.get_by_role("link", name="Forget this")).to_have_count(0)


async def test_a_cost_with_no_price_is_unknown_and_a_run_links_to_its_version(yard, console):
    await yard.publish(Agent(name="free", model=["mock/unlisted"], instructions="First wording"))
    yard.provider.script = ["Gratis."]
    run = await yard.mesh.run("No price", agent="free")
    await yard.publish(Agent(name="free", instructions="Second wording"))
    await console.visit("dashboard")
    await console.shows("free 1 run · Unknown")
    await console.visit("runs?agent=free")
    await expect(console.page.locator("td[data-title=Cost]")).to_have_text(["Unknown"])
    await console.visit(f"runs/{run.id}")
    await console.shows("CostUnknown")
    await expect(console.main.get_by_role("link", name="Runs")).to_have_attribute("href", "#/runs?agent=free")
    await console.page.get_by_role("link", name="free@1").click()
    await console.shows("First wording")


async def test_the_editor_acts_on_what_is_on_screen_and_says_what_follows(yard, console):
    await yard.publish(Agent(name="poet"), Agent(name="duo", strategy="sequential", members=["poet"]))
    await console.visit("agents/poet")
    await expect(console.page.locator("option[value=wait_for_event]")).to_be_attached()
    await console.fill({"Instructions": "Rhyme always."})
    await console.field("Who may run it").select_option("admin")
    await console.shows("The team 'duo' will fail without an admin's rights")
    yard.provider.script = ["A rhyme."]
    await console.press("Save and try the draft")
    await console.say("Go")
    await console.shows("A rhyme.")
    assert "Rhyme always." in str(yard.provider.requests[-1])
    await console.page.get_by_role("link", name="View run").click()
    await console.page.go_back()
    await expect(console.field("Agent")).to_have_value("poet@draft")

    await console.visit("agents/poet")
    await console.press("Archive")
    await console.shows("The team 'duo' will fail while 'poet' is archived")
    await console.press("Cancel", "Duplicate", "Create draft")
    await expect(console.page).to_have_url(re.compile("poet-copy"))
    assert (await yard.mesh.agents.GetAgent(GetAgentRequest(name="poet-copy"))).draft.instructions == "Rhyme always."
    await console.visit("agents")
    await console.press("New agent")
    await console.fill({"Name": "poet"})
    await console.press("Create draft")
    await console.shows("There is already an agent of that name")


async def test_a_roll_back_says_when_it_changed_nothing_and_blames_nobody(yard, console):
    for text in ("One", "Two", "One"):
        await yard.publish(Agent(name="swing", instructions=text))
    await console.visit("agents/swing")
    await console.fill({"Description": "Unsaved"})
    await console.press("Versions")
    await console.button("Roll back").last.click()
    await console.press("Roll back")
    await console.shows("Nothing changed: version 3 is already the same as version 1")
    await console.press("Definition")
    await console.shows("Draft saved")
    await expect(console.field("Description")).to_have_value("Unsaved")


async def test_each_upload_shows_its_true_end(yard, console):
    page = console.page

    async def choose(**texts):
        files = [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in texts.items()]
        await page.locator("input[type=file]").set_input_files(files)

    await console.visit("knowledge")
    await choose(**{"a.yaml": "days: 30", "id_rsa": "not really a key"})
    await console.press("Memories", "Collections")
    await console.shows("Added a.yaml", "Refused id_rsa")
    await expect(console.main).not_to_contain_text("allow_secrets")
    await console.press("Add anyway", "Add anyway")
    await choose(**{"a.yaml": "days: 60"})
    await console.shows("Added id_rsa", "Replaced a.yaml")
    await page.route("**/IngestDocument", lambda _: None)
    await choose(**{"b.txt": "b", "c.txt": "c"})
    await console.shows("Uploading b.txt")
    await page.reload()
    await console.shows("Replaced a.yaml", "Interrupted b.txt", "Not sent c.txt")

    await yard.mesh.retrieval.ShareCollection(ShareCollectionRequest(collection="documents", shared=True))
    await yard.publish(Agent(name="reader", context={"collections": ["documents"]}))
    await console.press("Delete documents", "Delete")
    await expect(page.get_by_role("alert")).to_contain_text("reader")
    await console.field("Delete it even though agents use it").check()
    await console.press("Delete")
    await console.shows("No collections yet")


async def test_audit_finds_one_key_by_its_name(yard, console):
    for name in ("laptop", "deploy-bot"):
        made = await yard.mesh.admin.CreateApiKey(CreateApiKeyRequest(user="mia", name=name, role="ROLE_ADMIN"))
        await Stubs(yard.mesh.channel, made.secret).user("guest")
    await console.visit("audit?query=deploy-bot&from=2020-01-01")
    await expect(console.page.locator("tbody tr")).to_contain_text(
        [f"miadeploy-bot {made.key.id}", f"deploy-bot ({made.key.id})"]
    )
    await expect(console.page.locator("tbody tr")).to_have_count(2)
    await console.visit("audit")
    await expect(console.field("From")).to_have_value("")


async def test_a_card_whose_tool_has_moved_shows_as_withdrawn(start_mesh, provider, yard, open_console):
    def with_refund_at(path):
        return start_mesh(**provider.settings, tools={"http": [yard.shop.tool(url=f"{yard.shop.url}/{path}")]})

    provider.script = [call("refund", amount=1)]
    mesh = await with_refund_at("old")
    await apply(mesh, name="clerk", tools=["refund"])
    run = await create(mesh, agent="clerk", conversation_id="moved")
    await reaches(mesh, run, "WAITING")
    await mesh.stop()
    mesh = await with_refund_at("new")
    console = await open_console(mesh.http, mesh.key, "/chat/moved")
    await console.shows("Withdrawn")
    await expect(console.page.get_by_role("article")).to_contain_text(f"{yard.shop.url}/new")


async def test_a_figure_leads_to_its_runs_and_their_reason(yard, console):
    await yard.publish(Agent(name="hasty", tools=["calculator"], limits={"max_steps": 1}))
    yard.provider.script = ["Fine.", call("calculator", expression="1")]
    picture = {"name": "receipt.png", "media_type": "image/png", "data": await console.button("Send").screenshot()}
    for text in ("This works", "This fails"):
        await yard.mesh.run(text, agent="hasty", attachments=[picture])
    await console.visit("dashboard")
    await console.page.get_by_role("link", name="Step limit, in hasty").click()
    await expect(console.page.locator("tbody tr")).to_have_text([re.compile("This fails.*Step limit")])
    await console.fill({"Search input or id": "THIS   fails"})
    await expect(console.page).to_have_url(re.compile("query=THIS"))
    await console.page.get_by_role("link", name="This fails").click()
    await console.shows("receipt.png")
    await console.page.locator(".is-model summary").click()
    await console.page.get_by_text("The request").click()
    await expect(console.page.locator(".is-model pre")).to_contain_text("This fails")


async def test_a_live_replay_is_the_replayers_and_its_card_says_what_was_done(yard, console):
    ann = await yard.mesh.user("ann")
    yard.provider.script = [call("refund", amount=7), "Refunded.", call("refund", amount=7)]
    card = await yard.waiting_run(ann, agent="clerk", input="Refund me")
    await decide(ann, card)
    await finished(ann, Run(id=card.run_id))
    await console.visit(f"runs/{card.run_id}")
    await console.press("Replay")
    await console.page.get_by_label("Call tools for real").check()
    await console.press("Replay")
    await expect(console.page.get_by_role("article")).to_contain_text(re.compile("replay.*already", re.I | re.S))
    await console.shows("Userroot")
    await expect(console.page.get_by_role("link", name="Open in Chat")).to_have_count(0)
