"""A whole mesh with scripted neighbours, and a browser tab that notes whatever it should never do."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

from playwright.async_api import expect

from runyard.v1.agents_pb2 import ApplyRequest
from runyard.v1.orchestrator_pb2 import ListApprovalsRequest
from runyard.v1.run_pb2 import CreateRunRequest
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import Mesh, eventually, running_mesh
from tests.support.provider import ScriptedProvider

BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-domain-reliability",
    "--disable-sync",
    "--metrics-recording-only",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
REFUND = {"type": "object", "properties": {"amount": {"type": "integer", "maximum": 100}}}


@dataclass
class Yard:
    mesh: Mesh
    provider: ScriptedProvider
    shop: ToolEndpoint
    # For starting another replica.
    settings: dict

    async def publish(self, *agents, **more):
        await self.mesh.agents.Apply(ApplyRequest(agents=agents, **more))

    async def waiting_run(self, caller=None, **request):
        """Starts a run and gives the approval that it stops at."""
        run = await (caller or self.mesh).orchestrator.CreateRun(CreateRunRequest(**request))
        return await self.approval_of(run.id)

    async def approval_of(self, run_id):
        async def pending():
            request = ListApprovalsRequest(run_id=run_id, pending_only=True)
            return (await self.mesh.orchestrator.ListApprovals(request)).approvals

        return (await eventually(pending))[0]


@asynccontextmanager
async def running_yard(data_dir, tool_description="Refunds an order.", more_tools=(), **more):
    """`refund` waits for the run's owner, `payout` for a reviewer, and `ship` for nobody."""
    async with ScriptedProvider() as provider, ToolEndpoint() as shop, ScriptedEmbeddings() as embeddings:
        tools = [
            shop.tool("refund", description=tool_description, input_schema=REFUND),
            shop.tool("payout", approval="reviewer"),
            shop.tool("ship", approval="none"),
        ]
        if "credentials" in more:
            tools.append(shop.tool("orders", effect="read", credential="shop"))
        settings = embeddings.settings(**provider.settings, tools={"http": tools, **dict(more_tools)}, model_retries=0)
        settings["models"]["sturdy"] = ["mock/flaky", "mock/model"]
        settings |= {"data_dir": data_dir, "quotas": {"daily_model_calls_per_user": 1000}, **more}
        async with running_mesh(**settings) as mesh:
            yield Yard(mesh, provider, shop, settings)


class Console:
    def __init__(self, page, address):
        self.page, self.address = page, address
        # Script errors, alerts, CSP violations and requests to other hosts.
        self.faults = []

    async def start(self, key, route):
        page, own = self.page, (f"{self.address}/", "blob:", "data:")
        page.on("pageerror", lambda error: self.faults.append(f"error: {error}"))
        page.on("request", lambda sent: sent.url.startswith(own) or self.faults.append(f"request: {sent.url}"))
        page.on("dialog", self._on_dialog)
        await page.expose_function("reportViolation", lambda text: self.faults.append(f"CSP: {text}"))
        await page.add_init_script(
            "addEventListener('securitypolicyviolation', e => reportViolation(e.violatedDirective + e.blockedURI))"
        )
        if key:
            await page.add_init_script(f"sessionStorage.setItem('runyard.credential', {json.dumps(key)})")
        await page.goto(f"{self.address}/#{route}")

    async def _on_dialog(self, dialog):
        if dialog.type != "beforeunload":
            self.faults.append(f"alert: {dialog.message}")
        await dialog.accept()

    @property
    def main(self):
        return self.page.get_by_role("main")

    async def visit(self, route):
        await self.page.goto(f"{self.address}/#/{route}")

    def button(self, name):
        """Inside the open dialog, if there is one."""
        reachable = self.page.locator("dialog[open], body:not(:has(dialog[open]))")
        return reachable.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    async def press(self, *names):
        for name in names:
            await self.button(name).click()

    async def fill(self, values):
        for label, value in values.items():
            await self.field(label).fill(value)

    async def say(self, text):
        await self.field("Message").fill(text)
        await self.press("Send")

    async def chat_with(self, agent, text):
        await self.visit(f"chat?agent={agent}")
        await self.say(text)

    async def shows(self, *texts):
        for text in texts:
            await expect(self.main).to_contain_text(text)

    async def download(self, button):
        async with self.page.expect_download() as started:
            await self.press(button)
        return json.loads((await (await started.value).path()).read_text())
