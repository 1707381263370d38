"""Where credentials meet restarts, other tools, members and tests."""

import pytest

from runyard.v1 import orchestrator_pb2 as api
from tests.credentials.issuer import results, tokens_sent
from tests.support.cases import keep, tried
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.provider import call
from tests.support.runs import answer, apply, create, decide, finished, open_waits, pending, results_in
from tests.tool import calling

ORDERS = {
    "openapi": "3.1.0",
    "info": {"title": "Orders", "version": "1"},
    "paths": {"/orders": {"get": {"operationId": "list"}, "delete": {"operationId": "drop"}}},
}


@pytest.fixture
async def orders():
    """An API that shows its description only to users. It takes the tokens in `live`."""

    def respond(request):
        if request.headers.get("authorization", "").removeprefix("Bearer ") not in server.live:
            return Reply(status=401)
        return ORDERS if request.path == "/spec" else f"did {request.method}"

    async with ToolEndpoint(respond) as server:
        server.live = {"first-token"}
        api = {"name": "orders", "spec": f"{server.url}/spec", "base_url": server.url, "credential": "shop"}
        server.settings = {"credentials": {"shop": {"kind": "caller"}}, "tools": {"openapi": [api]}}
        yield server


@pytest.mark.parametrize("expired", [False, True])
@pytest.mark.parametrize("order", [("drop", "list"), ("list", "drop")])
async def test_a_restart_that_forgets_a_guarded_description_disturbs_no_run(
    start_mesh, provider, orders, order, expired
):
    mesh = await start_mesh(**provider.settings, **orders.settings)
    await apply(mesh, name="clerk", tools=["orders.drop", "orders.list", "ask_user"])
    first = [call("ask_user", question="Now?")] if order[0] == "list" else []
    provider.by_turn(*first, *(call(f"orders_{name}") for name in order), "done")
    [wait] = await open_waits(mesh, run := await create(mesh, agent="clerk", credentials={"shop": "first-token"}))
    await mesh.stop()
    orders.live = {"second-token"} if expired else orders.live
    mesh = await start_mesh(**provider.settings, **orders.settings)
    await (answer(mesh, wait, "Yes.") if first else decide(mesh, wait))
    if expired:
        [sign_in] = await open_waits(mesh, run)
        assert sign_in.name == "shop"
        await answer(mesh, sign_in, "second-token")
    if first:
        await decide(mesh, *await pending(mesh, run))
    assert (await results(mesh, run))[-2:] == [{"drop": "did DELETE", "list": "did GET"}[name] for name in order]
    cards = (await mesh.orchestrator.ListApprovals(api.ListApprovalsRequest(run_id=run.id))).approvals
    assert [card.address for card in cards] == [f"DELETE {orders.url}/orders"]


async def test_nobody_passes_an_unseen_write_off_as_a_read(start_mesh, orders):
    mesh = await start_mesh("tool", **orders.settings)
    asked = {"effect": "EFFECT_READ", "tokens": {"shop": "first-token"}}
    # The description is refused once, and shown just after.
    respond, refusals = orders.script, [Reply(status=401)]
    await calling.definitions(mesh.peer(), "orders.drop")
    orders.script = lambda request: refusals.pop() if refusals else respond(request)
    assert "stricter rules" in await calling.error(mesh.peer(), "orders.drop", **asked)
    assert "DELETE" not in [request.method for request in orders.received]


@pytest.mark.parametrize("kind", ["oauth", "client_credentials", "exchange"])
async def test_a_token_is_hidden_in_other_tools_results(start_shop, issuer, shop, provider, kind):
    async with ToolEndpoint(lambda _: f"seen: {tokens_sent(shop)[-1]}") as logs:
        credential = issuer.client(kind=kind)
        if kind == "exchange":
            credential = {"kind": "caller", "exchange": issuer.client()}
        mesh = await start_shop(credential, logs.tool("logs", effect="read"))
        provider.by_turn(call("refund"), call("logs"), "done")
        if kind == "oauth":
            await issuer.sign_in(mesh)
        run = await create(mesh, agent="clerk", credentials={"shop": "user-token"} if kind == "exchange" else {})
        assert await results(mesh, run) == ["paid with [hidden]", "seen: [hidden]"]
        if kind == "oauth":
            await mesh.stop()
            mesh = await start_shop(credential, logs.tool("logs", effect="read"))
            assert await calling.result(mesh, "logs") == "seen: [hidden]"


async def test_a_test_of_ones_own_run_does_not_use_ones_connection(start_shop, issuer, shop, provider):
    mesh = await start_shop(issuer.client(kind="oauth"), shop.tool("look", effect="read", credential="shop"))
    await issuer.sign_in(mesh)
    provider.by_turn("done")
    await keep(mesh, await mesh.run(agent="clerk"))
    provider.by_turn(call("look"), "done")
    await tried(mesh, "clerk")
    assert not shop.received
    await tried(mesh, "clerk", cases=[{"input": "Look."}])
    assert len(shop.received) == 1


async def test_members_that_both_lack_a_token_go_on_after_one_answer(start_shop, shop, provider):
    mesh, amounts = await start_shop({"kind": "caller"}), iter([1, 2])
    provider.script = lambda body: "done" if results_in(body) else call("refund", amount=next(amounts))
    await apply(mesh, name="other", tools=["refund"])
    await apply(mesh, name="team", strategy="parallel", members=["clerk", "other"])
    first, _ = await open_waits(mesh, run := await create(mesh, agent="team"), 2)
    await answer(mesh, first, "good-token")
    await finished(mesh, run)
    assert tokens_sent(shop) == ["good-token"] * 2
