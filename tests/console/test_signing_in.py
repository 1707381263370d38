"""The console's own sign-in and a tool's, in a browser, against an OpenID provider that is not ours."""

import asyncio
from contextlib import ExitStack
from datetime import timedelta

import httpx2
import pytest
from oidc_provider_mock import run_server_in_thread
from playwright.async_api import expect

from tests.console.support import Console
from tests.credentials.issuer import results, tokens_sent
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.provider import call
from tests.support.runs import apply, create, open_waits

TOKEN_SECONDS = 2


@pytest.fixture
def issuers(monkeypatch):
    """The company's, and that of a system whose tokens are short-lived."""
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    with ExitStack() as stack:
        lives = (timedelta(hours=1), timedelta(seconds=TOKEN_SECONDS))
        servers = [stack.enter_context(run_server_in_thread(access_token_max_age=life)) for life in lives]
        yield [f"http://127.0.0.1:{server.server_port}" for server in servers]


async def authorize(console, subject):
    await console.page.locator("input[name=sub]").fill(subject)
    await console.press("Authorize")


async def test_sign_in_expiry_refresh_and_revocation(browser, start_mesh, provider, issuers):
    company, drive = issuers

    async def whose_files(request):
        asked = await http.get(f"{drive}/userinfo", headers={"authorization": request.headers["authorization"]})
        return f"files of {asked.json()['sub']}" if asked.is_success else Reply(status=401)

    async def opens(link, user):
        console = Console(await browser.new_page(), mesh.http)
        await console.page.goto(link)
        await console.press(f"Continue with {company.removeprefix('http://')}")
        await authorize(console, user)
        return console

    async with ToolEndpoint(whose_files) as files, httpx2.AsyncClient() as http:
        provider.by_turn(call("files"), "Here they are.")
        client = {"client_id": "runyard", "client_secret": "secret"}
        mesh = await start_mesh(
            **provider.settings,
            auth={"jwt": [{"issuer": company, "jwks_url": f"{company}/jwks", "audience": "runyard", **client}]},
            credentials={"drive": {"kind": "oauth", "issuer": drive, "scopes": ["openid"], **client}},
            tools={"http": [files.tool("files", effect="read", credential="drive")]},
        )
        await apply(mesh, name="clerk", tools=["files"])
        ann = mesh.acting_for("ann")
        [wait] = await open_waits(ann, run := await create(ann, agent="clerk"))

        bobs = await opens(wait.url, "bob")
        await bobs.shows("made for another user", "Not connected")
        anns = await opens(wait.url, "ann")
        await anns.page.wait_for_url(f"{drive}/**")
        await bobs.page.goto(anns.page.url)
        await authorize(bobs, "bob@drive")
        await bobs.shows("started by another user", "Not connected")
        assert (await open_waits(ann, run), files.received) == ([wait], [])

        await authorize(anns, "ann@drive")
        await anns.shows("You are signed in to drive")
        assert await results(ann, run) == ["files of ann@drive"]

        await asyncio.sleep(TOKEN_SECONDS)
        assert await results(ann, await create(ann, agent="clerk")) == ["files of ann@drive"]
        assert len(files.received) == 2
        stale = (await http.post(f"{drive}/users/ann@drive/revoke-tokens")).is_success and tokens_sent(files)[-1]

        await open_waits(ann, run := await create(ann, agent="clerk"))
        assert tokens_sent(files)[2:] == [stale]
        await anns.page.reload()
        await anns.shows("Expired")
        await anns.visit(f"runs/{run.id}")
        await anns.press("Sign in to drive")
        await authorize(anns, "ann@drive")
        await anns.shows("Here they are.")
        assert anns.page.url.endswith(run.id)

        await anns.visit("connections")
        await anns.press("Revoke drive", "Revoke")
        await anns.shows("Not connected")
        await open_waits(ann, await create(ann, agent="clerk"))
        assert len(files.received) == 4

        await anns.press("Sign out")
        await expect(anns.field("API key or token")).to_be_visible()
        await anns.page.goto(f"{mesh.http}/oauth/callback?code=anothers&state=anothers")
        await anns.shows("did not start in this tab")
