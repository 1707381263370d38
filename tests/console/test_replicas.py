"""Two people, each on a replica of their own, over PostgreSQL and Redis."""

import re
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import httpx
import pytest
from playwright.async_api import expect
from standardwebhooks import Webhook

from runyard.v1.admin_pb2 import CreateApiKeyRequest
from runyard.v1.agent_pb2 import Agent, Trigger
from tests.console.support import running_yard
from tests.support.mesh import running_mesh
from tests.support.provider import call, steps_taken
from tests.support.servers import free_port


def model(body):
    order = next(message["content"] for message in body["messages"] if message["role"] == "user")
    return "Done." if steps_taken(body) or "order" not in str(order) else call("refund", order=str(order)[-7:])


@pytest.fixture(scope="module")
async def yard(tmp_path_factory, postgres, redis):
    stores = {"database_url": postgres.new_database(), "redis_url": redis.url}
    # Nothing listens on these ports.
    down = {
        "mcp": [{"name": "wiki", "url": f"http://127.0.0.1:{free_port()}/mcp"}],
        "grpc": [{"name": "stock", "target": f"127.0.0.1:{free_port()}", "method": "shop.v1.Orders/GetOrder"}],
    }
    async with running_yard(tmp_path_factory.mktemp("data"), more_tools=down, **stores) as running:
        running.provider.script = model
        await running.publish(Agent(name="clerk", tools=["refund"]))
        yield running


@pytest.fixture(scope="module")
async def replica(yard):
    async with running_mesh(**yard.settings) as second:
        yield second


async def test_no_card_moves_and_whoever_comes_second_is_told(yard, replica, console, open_console):
    ann, rae = await yard.mesh.user("ann"), await yard.mesh.user("rae", "reviewer")
    for order in ("order 1", "order 2"):
        await yard.waiting_run(ann, agent="clerk", input=f"Please refund {order}")
    reviewer = await open_console(replica.http, rae.key, "/review")
    await console.visit("review")
    cards = reviewer.page.get_by_role("article")
    await cards.first.get_by_text("What led to this").click()
    await expect(cards.first).to_contain_text("Please refund order 1")
    await expect(reviewer.page.get_by_role("link", name="Open run")).to_have_count(0)
    await expect(console.button("Skip")).to_have_count(2)
    # The admin's screen stays as it is until they decide.
    await console.page.route("**/ListApprovals", lambda _: None)

    def place_of_second():
        return cards.last.evaluate("card => card.offsetTop")

    before, approve = await place_of_second(), reviewer.button("Approve").first
    await approve.scroll_into_view_if_needed()
    spot = await approve.bounding_box()
    await approve.click()
    await expect(cards.first).to_contain_text("Approved by rae")
    await reviewer.page.mouse.click(spot["x"] + 5, spot["y"] + 5)
    assert await place_of_second() == before

    await console.button("Skip").first.click()
    await console.shows("Yours came too late")
    await console.page.unroute("**/ListApprovals")
    await console.shows("was not used. Approved by rae.")
    await expect(cards.last).to_have_attribute("data-pending", "true")
    assert yard.shop.arguments == [{"order": "order 1"}]


async def test_the_later_of_two_edits_to_a_trigger_is_refused(yard, replica, console, open_console):
    await yard.publish(triggers=[Trigger(name="shared", agent="clerk", input="Old", schedule={"cron": "0 0 29 2 *"})])
    other = await open_console(replica.http, replica.key)
    for tab, text in [(console, "Mine"), (other, "Theirs")]:
        await tab.visit("triggers")
        await tab.press("Edit shared")
        await tab.fill({"Input": text})
    await console.press("Save")
    await expect(other.page.locator("td .clamp")).to_have_text("Mine")
    await other.press("Save")
    await other.shows("Someone else changed this")
    await expect(other.field("Input")).to_have_value("Theirs")
    await console.press("Run shared now", "Run now")
    await console.shows("Succeeded", "Mine")
    await console.page.get_by_role("link", name="shared").click()
    await expect(console.page.locator("tbody tr")).to_have_text([re.compile("Mine.*Succeeded")])


async def test_a_sender_signs_with_the_renewed_secret_at_the_address_shown(yard, replica, open_console):
    await yard.publish(triggers=[Trigger(name="hook", agent="clerk", webhook={})])
    console = await open_console(replica.http, replica.key, "/triggers")
    await console.press("Renew the secret of hook", "Renew")
    secret = await console.field("Secret").input_value()
    address = await console.page.locator("dialog dd code").inner_text()
    now = int(time.time())
    signature = Webhook(secret).sign("one", datetime.fromtimestamp(now, UTC), "Hello")
    headers = {"webhook-id": "one", "webhook-timestamp": str(now), "webhook-signature": signature}
    async with httpx.AsyncClient(trust_env=False) as sender:
        assert (await sender.post(address, content="Hello", headers=headers)).status_code == 202
    await console.press("Close")
    await expect(console.page.get_by_role("row", name=re.compile("^hook"))).to_contain_text("Succeeded")


async def test_a_schedule_past_a_change_of_the_clocks_keeps_its_local_time(yard, console):
    today = datetime.now(ZoneInfo("Europe/Oslo")).replace(hour=6, minute=0, second=0, microsecond=0)
    due = next(day for ahead in range(1, 366) if (day := today + timedelta(ahead)).utcoffset() != today.utcoffset())
    schedule = {"cron": f"0 6 {due.day} {due.month} *", "timezone": "Europe/Oslo"}
    await yard.publish(triggers=[Trigger(name="seasonal", agent="clerk", input="Report", schedule=schedule)])
    await console.visit("triggers")
    shown = console.page.get_by_role("row", name="seasonal").locator("time")
    await expect(shown).to_have_attribute("datetime", f"{due.astimezone(UTC):%Y-%m-%dT%H:%M}:00.000Z")


async def test_a_long_list_pages_to_its_end_and_servers_that_are_down_show(yard, console):
    for number in range(60):
        await yard.mesh.admin.CreateApiKey(CreateApiKeyRequest(user="crowd", name=f"crowd {number}"))
    await console.visit("audit?query=crowd")
    await console.press("Show more")
    await expect(console.page.locator("tbody tr")).to_have_count(60)
    await console.main.evaluate("main => main.scrollTo(0, 1000)")
    await console.page.get_by_role("link", name="Tools").click()
    for name in ("wiki", "stock"):
        await expect(console.page.get_by_role("row", name=name)).to_contain_text("Failing")
    await console.page.go_back()
    await expect(console.main).to_have_js_property("scrollTop", 1000)
