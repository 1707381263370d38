"""MCP servers that name their own issuer and show their tools only to users, and gRPC servers."""

import asyncio
import json
from contextlib import nullcontext

import pytest
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings

from tests.credentials.issuer import results
from tests.support.mesh import eventually
from tests.support.provider import call
from tests.support.runs import apply, create, open_waits
from tests.support.servers import free_port
from tests.tool import calling
from tests.tool.test_grpc import Shop, descriptor_set  # noqa: F401


@pytest.fixture
async def notes(issuer):
    """The address of a server that the SDK guards."""

    class Verifier:
        async def verify_token(self, token):
            return (
                AccessToken(token=token, client_id="any", scopes=["notes"], resource=url)
                if token in issuer.live
                else None
            )

    port = free_port()
    url = f"http://127.0.0.1:{port}/mcp"
    auth = AuthSettings(
        issuer_url=issuer.url, resource_server_url=url, required_scopes=["notes"], validate_token_resource=True
    )
    server = MCPServer("notes", token_verifier=Verifier(), auth=auth)

    @server.tool()
    def find(word: str) -> str:
        return f"found {word}"

    @server.tool()
    def wipe() -> str:
        raise AssertionError("nobody approved this")

    web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), port=port, log_config=None))
    web.capture_signals = nullcontext
    serving = asyncio.create_task(web.serve())
    await eventually(lambda: web.started)
    yield url
    web.should_exit = True
    await serving


async def test_runs_wait_for_a_server_whose_tools_nobody_has_seen(start_mesh, provider, issuer, notes):
    server = {"name": "notes", "url": notes, "credential": "notes", "approval": "none"}
    server["tools"] = {"wipe": {"approval": "reviewer"}}
    mesh = await start_mesh(**provider.settings, credentials={"notes": {"kind": "oauth"}}, tools={"mcp": [server]})
    await apply(mesh, name="one", tools=["notes.find"])
    await apply(mesh, name="all", tools=["notes.*"])
    provider.by_turn(call("notes_find", word="tea"), "done")
    await open_waits(mesh, named := await create(mesh, agent="one"))
    asked = [{"name": "find", "arguments": {"word": "cake"}}, {"name": "find"}, {"name": "wipe"}]
    provider.by_turn(call("notes_list_tools"), "done")
    await open_waits(mesh, whole := await create(mesh, agent="all"))

    await issuer.sign_in(mesh, "notes")
    assert await results(mesh, named) == ["found tea"]
    assert [tool["name"] for tool in json.loads(*await results(mesh, whole))] == ["find", "wipe"]
    assert [(form["client_id"], form["resource"]) for form in issuer.forms] == [("registered", notes)]
    assert set(await calling.definitions(mesh, "notes.*")) == {"notes.find", "notes.wipe"}
    issuer.live.clear()
    found, bad, stricter = [(await calling.call(mesh.peer(), "notes.call_tool", each)).result for each in asked]
    assert (found, "word" in bad, "stricter rules" in stricter) == ("found cake", True, True)
    assert len(issuer.grants("refresh_token")) == 1


async def test_an_operators_token_lists_and_calls(start_mesh, issuer, notes):
    credentials = {"notes": issuer.client(kind="client_credentials")}
    tools = {"mcp": [{"name": "notes", "url": notes, "credential": "notes"}]}
    peer = (await start_mesh("tool", credentials=credentials, tools=tools)).peer()
    assert await calling.result(peer, "notes.find", {"word": "tea"}) == "found tea"
    assert issuer.forms == [{"grant_type": "client_credentials", "resource": notes}]


async def test_a_replica_learns_the_tools_with_a_calls_own_token(start_mesh, issuer, notes):
    tools = {"mcp": [{"name": "notes", "url": notes, "credential": "notes"}]}
    peer = (await start_mesh("tool", credentials={"notes": {"kind": "caller"}}, tools=tools)).peer()
    issuer.live.add("anns-token")
    assert (await calling.call(peer, "notes.find", tokens={"notes": "stale"})).need.name == "notes"
    assert set(await calling.definitions(peer, "notes.*")) == {"notes.list_tools", "notes.call_tool"}
    assert await calling.result(peer, "notes.find", {"word": "tea"}, tokens={"notes": "anns-token"}) == "found tea"
    assert set(await calling.definitions(peer, "notes.*")) == {"notes.find", "notes.wipe"}


async def test_a_grpc_server_gets_the_token_as_metadata(start_mesh, descriptor_set):  # noqa: F811
    await (shop := Shop(descriptor_set)).start()
    tools = {"grpc": [shop.tool(credential="shop")]}
    peer = (await start_mesh("tool", credentials={"shop": {"kind": "caller"}}, tools=tools)).peer()
    await calling.result(peer, "order", {"order_id": "1"}, tokens={"shop": "anns-token", "other": "not-for-it"})
    lacking = await calling.call(peer, "order", {"order_id": "UNAUTHENTICATED"}, tokens={"shop": "anns-token"})
    await shop.server.stop(None)
    assert [each["authorization"] for each in shop.calls] == ["Bearer anns-token"] * 2
    assert (lacking.need.name, "not-for-it" in str(shop.calls)) == ("shop", False)
