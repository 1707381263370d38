"""Every page, filled with script-laden text: it stays text, fits a phone, and passes axe in both themes."""

import pytest
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from runyard.v1.admin_pb2 import CreateApiKeyRequest
from runyard.v1.agent_pb2 import Agent, Trigger
from runyard.v1.cases_pb2 import TEST_STATE_RUNNING, GetTestRequest, SaveCaseRequest, StartTestRequest
from runyard.v1.memory_pb2 import SaveMemoryRequest
from runyard.v1.orchestrator_pb2 import RateRunRequest
from runyard.v1.retrieval_pb2 import IngestDocumentRequest
from tests.console.support import running_yard
from tests.support.endpoint import Reply
from tests.support.mesh import eventually
from tests.support.provider import Turn, call
from tests.support.runs import create, reaches

SCRIPT = "<img src=x onerror=alert(1)><script>alert(2)</script>"
AXE = Axe().axe_script
SERIOUS = """async options => (await axe.run({resultTypes: ["violations"], ...options})).violations
    .filter(({impact}) => ["serious", "critical"].includes(impact))
    .flatMap(({id, nodes}) => nodes.map(({html, failureSummary}) => [id, html, failureSummary].join(" ")))"""
OVERFLOW = """() => [...document.querySelectorAll("html, main, .transcript")]
    .some(frame => frame.scrollWidth > frame.clientWidth)"""


@pytest.fixture(scope="module")
async def yard(tmp_path_factory):
    async with running_yard(tmp_path_factory.mktemp("data"), tool_description=SCRIPT) as running:
        yield running


@pytest.fixture(scope="module")
async def routes(yard):
    """Each page's address, and a text that shows when it has loaded."""
    mesh = yard.mesh
    header = {"collection": "notes", "name": f"{SCRIPT}.txt"}
    await mesh.retrieval.IngestDocument(IngestDocumentRequest(header=header, data=f"Notes {SCRIPT}".encode()))
    await mesh.memory.SaveMemory(SaveMemoryRequest(text=SCRIPT))
    await mesh.admin.CreateApiKey(CreateApiKeyRequest(user=SCRIPT, name=SCRIPT))
    clerk = Agent(
        name="clerk", description=SCRIPT, tools=["refund", "ship", "ask_user"], context={"collections": ["notes"]}
    )
    flow = Agent(name="flow", strategy="graph", graph={"nodes": [{"id": "ask", "approval": SCRIPT}]})
    await yard.publish(clerk, flow, triggers=[Trigger(name="hook", agent="clerk", input=SCRIPT, webhook={})])
    clerk.instructions = SCRIPT
    await yard.publish(clerk, notes=SCRIPT, percent=100)

    nested = "*a _b " * 40 + " b_ a*" * 40
    # The shop stands for another host. It may be linked to, and the browser must never call it.
    markdown = (
        f"# Title\n\n{SCRIPT} [1]\n\n![leak]({yard.shop.url}/leak) [run](javascript:alert(3)) [out](//127.0.0.1) "
        f"[page](data:text/html,x)\n\n<style>*{{color:red}}</style>\n\n- {nested}\n\n| a |\n|-|\n| {'wide' * 60} |"
    )
    yard.shop.script = [Reply(SCRIPT), Reply(SCRIPT, status=500)]
    yard.provider.script = [
        call("ship", to=SCRIPT),
        markdown,
        Turn(SCRIPT, status=400),
        call("ship", SCRIPT, to=SCRIPT),
        call("ask_user", question=SCRIPT, options=[SCRIPT, "No"]),
    ]
    done = await mesh.run(SCRIPT, agent="clerk", conversation_id="talk", labels={"note": SCRIPT})
    failed = await mesh.run(SCRIPT, agent="clerk", conversation_id="talk")
    await yard.waiting_run(agent="clerk", input=SCRIPT, conversation_id="talk")
    await yard.waiting_run(agent="flow", input=SCRIPT)
    asking = await create(mesh, SCRIPT, agent="clerk")
    await reaches(mesh, asking, "WAITING")
    await mesh.orchestrator.RateRun(RateRunRequest(id=done.id, rating="RATING_BAD", comment=SCRIPT))
    await mesh.cases.SaveCase(SaveCaseRequest(run_id=done.id, example={"name": SCRIPT, "contains": [SCRIPT]}))
    yard.provider.script = [SCRIPT, "No."]
    test = await mesh.cases.StartTest(StartTestRequest(agent="clerk", baseline="clerk@1"))

    async def tested():
        return (await mesh.cases.GetTest(GetTestRequest(id=test.id))).state != TEST_STATE_RUNNING

    await eventually(tested)
    scripted = ["runs", "review", "agents", "agents/clerk?tab=versions", "tools", "triggers", "keys"]
    scripted += ["knowledge/notes/root", "knowledge?tab=search&query=notes", "knowledge?tab=memories"]
    scripted += ["agents/clerk?tab=cases", f"tests/{test.id}"]
    return {
        "chat/talk": "may already have happened",
        f"runs/{done.id}": "mock/model",
        f"runs/{done.id}/{failed.id}": "Tool calls",
        f"runs/{asking.id}": "Decline",
        "agents/clerk?version=1": "This is version 1",
        "agents/clerk?tab=call": "AG-UI",
        "tests": "clerk@2 against clerk@1",
        "chat": "What should an agent do?",
        "agents/flow": "Valid",
        "agents/assistant": "Strategy",
        "knowledge": "Private",
        "dashboard": "v1, stable",
        "connections": "Connections",
        "providers": "mock/model",
        "audit": "key.create",
        **dict.fromkeys(scripted, SCRIPT),
    }


async def check(console, name):
    page = console.page
    # The themes differ only in colour.
    for theme, options in {"light": {}, "dark": {"runOnly": ["color-contrast", "link-in-text-block"]}}.items():
        await page.emulate_media(color_scheme=theme)
        assert await page.evaluate(SERIOUS, options) == [], f"{name}, {theme}"
    assert await console.main.locator("script, style, iframe, img[src=x]").count() == 0, name
    await page.set_viewport_size({"width": 360, "height": 740})
    assert not await page.evaluate(OVERFLOW), name
    await page.set_viewport_size({"width": 1280, "height": 720})


@pytest.mark.timeout(600)
async def test_every_page(routes, console):
    page = console.page
    await page.evaluate(AXE)
    for route, text in routes.items():
        await console.visit(route)
        await console.shows(text)
        await expect(page.get_by_role("status", name="Loading")).to_have_count(0)
        await page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        if route == "chat":
            await console.press("Options")
        await check(console, route)


async def test_the_sign_in_page_and_a_dialog(yard, console, open_console):
    await console.visit("triggers")
    await console.press("New trigger")
    for tab in (console, await open_console(yard.mesh.http)):
        await tab.page.evaluate(AXE)
        await expect(tab.page.locator("form")).to_be_visible()
        await check(tab, tab.page.url)
    await console.page.keyboard.press("Escape")
    await expect(console.button("New trigger")).to_be_focused()


async def test_markdown_loads_no_image_and_links_only_to_the_web(yard, routes, console):
    await console.visit("chat/talk")
    answer = console.page.locator(".markdown").first
    await expect(answer).to_contain_text(SCRIPT)
    await expect(answer).to_contain_text("<style>")
    await expect(answer.locator("img")).to_have_count(0)
    await expect(answer.locator("a")).to_have_text(["[image: leak]"])
    assert {request.path for request in yard.shop.received} == {"/ship"}
