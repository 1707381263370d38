"""Connections that users sign in for, and tokens that an issuer grants without them."""

import asyncio

import httpx2
import pytest
from pydantic import ValidationError

from runyard.kit.settings import Settings, load_settings
from runyard.v1 import admin_pb2
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import tool_pb2 as pb
from tests.credentials.issuer import query_of, results, tokens_sent
from tests.support.endpoint import Reply
from tests.support.mesh import Stubs, refused
from tests.support.pages import blocks
from tests.support.runs import answer, create, open_waits
from tests.tool.calling import call, result

PAID = "paid with [hidden]"


async def standing(stubs, **request):
    [connection] = (await stubs.tool.ListConnections(pb.ListConnectionsRequest(**request))).connections
    return pb.ConnectionState.Name(connection.state).removeprefix("CONNECTION_STATE_")


async def test_one_sign_in_wakes_every_run_even_after_a_restart(start_shop, issuer, shop, stores):
    credential = issuer.client(kind="oauth", scopes="orders refunds", resource="https://shop.example.com")
    mesh = await start_shop(credential, **stores)
    ann = await mesh.user("ann")
    runs = [await create(ann, agent="clerk") for _ in range(2)]
    [wait], _ = [await open_waits(ann, run) for run in runs]
    assert wait.url.startswith(f"{mesh.http}/oauth/shop/sign-in?")
    await mesh.stop()
    mesh = await start_shop(credential, **stores, http={"public_url": mesh.http})
    ann = Stubs(mesh.channel, ann.key)
    assert list((await issuer.sign_in(ann)).scopes) == ["orders", "refunds"]
    assert [await results(ann, run) for run in (*runs, await create(ann, agent="clerk"))] == [[PAID]] * 3
    assert [form["resource"] for form in issuer.forms] == ["https://shop.example.com"]
    replay = await ann.orchestrator.ReplayRun(api.ReplayRunRequest(id=runs[0].id, live_tools=True))
    assert [wait.url for wait in await open_waits(ann, replay)] == [""]
    assert len(shop.received) == 3


async def test_a_sign_in_whose_wake_up_was_lost_is_found(start_shop, issuer):
    mesh = await start_shop(issuer.client(kind="oauth"))
    await open_waits(mesh, run := await create(mesh, agent="clerk"))
    started = await mesh.tool.StartSignIn(pb.StartSignInRequest(credential="shop"))
    await mesh.peer().tool.RedeemSignIn(pb.FinishSignInRequest(callback_url=issuer.consent(started.url)))
    assert await results(mesh, run) == [PAID]


async def test_a_link_connects_nothing_for_another_user(start_shop, issuer):
    mesh = await start_shop(issuer.client(kind="oauth"))
    ann, bob = await mesh.user("ann"), await mesh.user("bob")
    [wait] = await open_waits(ann, run := await create(ann, agent="clerk"))

    async def visit(url, user=None):
        async with httpx2.AsyncClient() as browser:
            return await browser.get(url, headers=user and dict(user.metadata))

    assert (await visit(wait.url, bob)).status_code == 403
    assert "#/connections?" in (await visit(wait.url)).headers["location"]
    at_issuer = (await visit(wait.url, ann)).headers["location"]
    assert "resource" not in query_of(at_issuer)
    landing = issuer.consent(at_issuer)
    assert [(await visit(landing, user)).status_code for user in (None, bob, mesh)] == [303, 404, 404]
    assert ([await standing(user) for user in (ann, bob)], issuer.forms) == (["NOT_CONNECTED"] * 2, [])
    assert [(await visit(landing, ann)).status_code for _ in range(2)] == [303, 303]
    assert (await results(ann, run), len(issuer.forms)) == ([PAID], 1)


async def test_replicas_spend_a_rotating_refresh_token_once(start_mesh, issuer, shop, cluster):
    settings = {"credentials": {"shop": issuer.client(kind="oauth")}, "tools": {"http": [shop.tool(credential="shop")]}}
    first = await start_mesh("tool", "orchestrator", **settings, **cluster)
    replicas = [mesh.peer("ann") for mesh in (first, await start_mesh("tool", **settings, **cluster))]
    await issuer.sign_in(replicas[0])
    issuer.delay = 0.1
    for turn in (1, 2):
        issuer.live.clear()
        calls = [result(replicas[each % 2], "refund", call_id=f"{turn}-{each}") for each in range(8)]
        assert await asyncio.gather(*calls) == [PAID] * 8
        assert len(issuer.grants("refresh_token")) == turn


async def test_a_connection_that_cannot_be_refreshed_is_a_wait(start_shop, issuer, shop):
    mesh = await start_shop(issuer.client(kind="oauth"))
    issuer.lifetime = 0.01
    await issuer.sign_in(mesh)
    issuer.lifetime = 3600
    assert await results(mesh, await create(mesh, agent="clerk")) == [PAID]
    assert tokens_sent(shop) == [issuer.issued[2]]
    issuer.live.clear()
    issuer.refresh_tokens.clear()
    await open_waits(mesh, run := await create(mesh, agent="clerk"))
    assert await standing(mesh) == "EXPIRED"
    shop.script = [Reply(status=401), Reply(status=401), "paid"]
    await issuer.sign_in(mesh)
    [wait] = await open_waits(mesh, run)
    assert (await standing(mesh), len(shop.received)) == ("CONNECTED", 4)
    await answer(mesh, wait, "good-1")
    assert await results(mesh, run) == ["paid"]


async def test_revocation_and_erasure_reach_the_issuer(start_shop, issuer):
    mesh = await start_shop(issuer.client(kind="oauth"))
    ann, bob = mesh.acting_for("ann"), await mesh.user("bob")
    for user in (ann, bob):
        await issuer.sign_in(user)
    with refused("NOT_FOUND"):
        await bob.tool.RevokeConnection(pb.RevokeConnectionRequest(credential="shop", user="ann"))
    assert (await bob.tool.RevokeConnection(pb.RevokeConnectionRequest(credential="shop"))).revoked_at_issuer
    await open_waits(bob, await create(bob, agent="clerk"))
    assert await standing(mesh, user="ann") == "CONNECTED"
    await mesh.admin.EraseUser(admin_pb2.EraseUserRequest(user="ann"))
    assert (await standing(mesh, user="ann"), issuer.refresh_tokens) == ("NOT_CONNECTED", set())
    stranger = await mesh.user("eve", tenant="other")
    assert not (await stranger.tool.ListConnections(pb.ListConnectionsRequest())).connections


async def test_an_operators_token_is_shared_renewed_once_and_then_an_error(start_shop, issuer, shop):
    client = issuer.client(kind="client_credentials", issuer="", token_url=f"{issuer.url}/token", scopes=["a"])
    ann = (await start_shop(client)).peer("ann")
    assert await asyncio.gather(*(result(ann, "refund", call_id=str(each)) for each in range(4))) == [PAID] * 4
    assert issuer.forms == [{"grant_type": "client_credentials", "scope": "a"}]
    issuer.live.clear()
    assert await result(ann, "refund", call_id="renewed") == PAID
    shop.script = lambda _: Reply(status=401)
    failed = await call(ann, "refund", call_id="refused")
    assert (failed.is_error, failed.HasField("need"), shop.counts["refused"], len(issuer.forms)) == (True, False, 2, 3)


async def test_a_callers_token_is_exchanged_and_never_sent_itself(start_shop, issuer, shop):
    mesh = await start_shop({"kind": "caller", "exchange": issuer.client(audience="erp")})
    run = await create(mesh, agent="clerk", credentials={"shop": "expired"})
    await answer(mesh, *await open_waits(mesh, run), "user-ann")
    assert await results(mesh, run) == [PAID]
    assert await results(mesh, await create(mesh, agent="clerk", credentials={"shop": "user-bob"})) == [PAID]
    exchanged = [(form["subject_token"], form["audience"]) for form in issuer.grants("token-exchange")]
    assert exchanged == [("expired", "erp"), ("user-ann", "erp"), ("user-bob", "erp")]
    assert tokens_sent(shop) == issuer.issued[::2]


def test_the_settings_on_the_page_load(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "secret")
    (file := tmp_path / "runyard.yaml").write_text("".join(blocks("credentials.md", "yaml")))
    settings = load_settings(file)
    assert settings.mcp_server_of("tracker") == "https://tracker.example.com/mcp"
    assert settings.credentials["erp"].exchange.audience == "erp"


@pytest.mark.parametrize(
    ("credentials", "words"),
    [
        ({"shops": {"kind": "caller"}}, "no credential 'shop'.*shops"),
        ({"shop": {"kind": "oauth"}}, "set `issuer`"),
        ({"shop": {"kind": "oauth", "issuer": "http://id.example.com"}}, "https://"),
        ({"shop": {"kind": "caller", "scopes": ["a"]}}, "takes no `scopes`"),
        ({"shop": {"kind": "client_credentials", "client_id": "a"}}, "`token_url`"),
    ],
)
def test_settings_at_fault_are_named(credentials, words):
    tool = {"name": "refund", "url": "https://shop.example.com", "credential": "shop"}
    with pytest.raises(ValidationError, match=words):
        Settings.model_validate({"credentials": credentials, "tools": {"http": [tool]}})
