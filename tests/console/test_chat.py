import asyncio

from playwright.async_api import expect

from runyard.v1.agent_pb2 import Agent
from runyard.v1.orchestrator_pb2 import DecideApprovalRequest, ListRunsRequest
from runyard.v1.run_pb2 import DECISION_SKIP, RUN_STATE_CANCELLED
from tests.strategies.scenarios import SCENARIOS
from tests.support.provider import Turn, call
from tests.support.servers import free_port


async def test_an_answer_streams_as_markdown_and_the_conversation_is_kept(yard, console):
    hold = asyncio.Event()
    yard.provider.script = [call("calculator", expression="6*7"), Turn(["It is ", "**42**."], hold=hold), "Welcome."]
    page = console.page
    await console.say("What is six times seven?")
    await expect(page.locator(".markdown strong")).to_have_text("42")
    await expect(console.button("Stop")).to_be_visible()
    hold.set()
    await expect(console.button("Stop")).to_have_count(0)
    await console.say("Thanks")
    await console.shows("Welcome.")
    await expect(console.button("Stop")).to_have_count(0)

    await page.get_by_role("link", name="New chat").click()
    await expect(page.locator(".question")).to_have_count(0)
    await page.get_by_role("link", name="What is six times seven?").click()
    await expect(page.locator(".markdown")).to_have_text(["It is 42.", "Welcome."])
    await page.locator("summary", has_text="calculator").click()
    await expect(page.locator("pre")).to_have_text(['{ "expression": "6*7" }', "42"])

    await console.press("Rename conversation")
    await console.fill({"Title": "Sums"})
    await console.press("Rename")
    await expect(page.get_by_role("heading", name="Sums")).to_be_visible()
    await console.press("Delete conversation", "Delete")
    await expect(page.get_by_role("link", name="Sums")).to_have_count(0)


async def test_a_reload_in_mid_answer_carries_on(yard, console):
    reloaded, hold = asyncio.Event(), asyncio.Event()
    question = "Tell me a story. " * 40 + "The end."

    class Halves(list):
        """The provider's chunks, of which the second half waits for the reload."""

        def __iter__(self):
            yield "Once 🦊 upon "
            while not reloaded.is_set():
                yield " "
            yield "a time."

    yard.provider.script = [Turn(Halves(), pace=0.1, hold=hold)]
    answer = console.page.locator(".answer .markdown")
    await console.say(question)
    await expect(answer).to_have_text("Once 🦊 upon")
    await console.page.reload()
    await expect(answer).to_have_text("Once 🦊 upon")
    await console.shows(question)
    reloaded.set()
    await expect(answer).to_have_text("Once 🦊 upon a time.")
    hold.set()
    await expect(console.button("Copy answer")).to_be_visible()
    await expect(answer).to_have_text("Once 🦊 upon a time.")


async def test_a_broken_stream_says_so_and_drops_the_text_of_the_attempt_that_died(start_mesh, provider, open_console):
    provider.script = [Turn("A first try", hold=asyncio.Event()), "The second try."]
    settings = {**provider.settings, "http": {"listen": f"127.0.0.1:{free_port()}"}, "drain_seconds": 0.1}
    mesh = await start_mesh(**settings)
    console = await open_console(mesh.http, mesh.key)
    await console.say("Go")
    await console.shows("A first try")
    await mesh.stop()
    await console.shows("The connection broke")
    await start_mesh(**settings)
    await expect(console.page.locator(".answer .markdown")).to_have_text("The second try.")
    await expect(console.main).not_to_contain_text("The connection broke")
    await console.page.get_by_role("link", name="View run").click()
    await expect(console.page.locator(".is-takeover")).to_have_count(1)


async def test_a_providers_trouble_is_shown_until_it_passes(start_mesh, provider, open_console):
    provider.script = lambda _: Turn("melting", status=503)
    mesh = await start_mesh(**provider.settings)
    console = await open_console(mesh.http, mesh.key)
    await console.say("Go")
    await console.shows("Provider unavailable", "melting", "Next try in")
    provider.script = lambda _: "Back."
    await console.shows("Back.")
    await expect(console.main).not_to_contain_text("melting")


async def test_a_double_click_sends_once_and_stop_keeps_the_text(yard, console):
    yard.provider.script = [Turn("On and on", hold=asyncio.Event())]
    await console.field("Message").fill("Ramble")
    await console.button("Send").dblclick(delay=150)
    await console.shows("On and on")
    await console.press("Stop")
    for _ in ("live", "stored"):
        await console.shows("Stopped.", "On and on")
        await console.page.reload()
    [run] = (await yard.mesh.orchestrator.ListRuns(ListRunsRequest(query="Ramble"))).runs
    assert run.state == RUN_STATE_CANCELLED


async def test_an_approval_shows_the_exact_arguments_and_sends_them_once(yard, console):
    await yard.publish(Agent(name="clerk", tools=["refund"]))
    arguments = {"order": 9007199254740993, "to": "ann\u202egro.x\u200b"}
    yard.provider.script = [call("refund", "It came broken.", **arguments), "Refunded."]
    await console.page.reload()
    await console.field("Agent").select_option("clerk")
    await console.say("Refund me")
    card = console.page.get_by_role("article", name="Approval: refund")
    await expect(card.locator("pre")).to_have_text('{ "order": 9007199254740993, "to": "annU+202Egro.xU+200B" }')
    await expect(card).to_contain_text("It came broken.")
    assert yard.shop.arguments == []
    await console.press("Approve")
    await console.shows("Refunded.", "Approved")
    assert yard.shop.arguments == [arguments]


async def test_an_uploaded_document_is_found_and_cited(yard, console):
    page = console.page
    await console.visit("knowledge")
    await console.field("Collection").fill("policies")
    await page.locator("input[type=file]").set_input_files(
        [
            {"name": "broken.pdf", "mimeType": "application/pdf", "buffer": b"no PDF"},
            {"name": "returns.md", "mimeType": "text/markdown", "buffer": b"# Returns\n\nReturns take thirty days."},
        ]
    )
    await console.shows("Refused broken.pdf", "Added returns.md")
    await console.press("Search")
    await console.fill({"Search documents": "returns"})
    await console.shows("Returns take thirty days.")

    yard.provider.script = ["Thirty days [1], not [1, 7]."]
    await console.visit("chat")
    await console.press("Options")
    await console.fill({"Collections": "policies"})
    await console.say("How long do returns take?")
    for _ in ("live", "from the stored turn"):
        await console.press("Source 1: returns.md")
        await expect(page.get_by_role("dialog")).to_contain_text("Returns take thirty days.")
        await console.shows("not [1, 7].")
        await page.reload()


async def test_attachments_and_options_reach_the_model_and_a_refusal_keeps_the_message(yard, console):
    yard.provider.script = ["A dot."]
    picture = {"name": "dot.png", "mimeType": "image/png", "buffer": await console.button("Send").screenshot()}
    await console.page.locator("input[type=file]").set_input_files(picture)
    await console.press("Options")
    await console.fill({"Models": "nonesuch"})
    await console.say("What is this?")
    await expect(console.page.get_by_role("alert")).to_contain_text("nonesuch")
    await console.press("Remove nonesuch")
    await console.field("No tools").check()
    await console.press("Send")
    await console.shows("A dot.", "dot.png")
    sent = yard.provider.requests[-1]
    assert "tools" not in sent
    assert [part["type"] for part in sent["messages"][-1]["content"]] == ["image_url", "text"]


async def test_a_plan_is_shown_and_a_hidden_tab_catches_up(yard, console):
    page, scenario = console.page, SCENARIOS["plan"]
    await yard.publish(*scenario.agents)
    yard.provider.script = scenario.script
    approval = await yard.waiting_run(agent=scenario.agent, input="Work it out")
    await console.visit(f"runs/{approval.run_id}")
    await console.shows("Do pay. refund after", "Approval of refund")

    set_hidden = """value => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    async with page.expect_event("requestfailed", lambda request: request.url.endswith("/WatchRun")):
        await page.evaluate(set_hidden, True)
    await yard.mesh.orchestrator.DecideApproval(DecideApprovalRequest(id=approval.id, decision=DECISION_SKIP))
    await page.evaluate(set_hidden, False)
    await console.shows("Succeeded", scenario.output)
    await expect(page.locator(".is-approval")).to_have_count(1)
