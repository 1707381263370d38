"""The same from the command line, the client and REST, and the console's sign-in without a browser."""

import httpx2

from runyard.client import AsyncClient
from runyard.v1.admin_pb2 import FinishSignOnRequest, StartSignOnRequest
from tests.cli.conftest import offline_cli  # noqa: F401
from tests.credentials.issuer import tokens_sent
from tests.support.mesh import Stubs, refused


async def test_the_command_line(start_shop, issuer, shop, offline_cli, monkeypatch):  # noqa: F811
    mesh, cli = await start_shop(issuer.client(kind="oauth")), offline_cli
    for name, value in {
        "RUNYARD_SERVER": mesh.process.grpc_address,
        "RUNYARD_API_KEY": mesh.key,
        "T": "good-1",
    }.items():
        monkeypatch.setenv(name, value)
    assert "good-1" not in (await cli("run", "hi", "--credential", "shop=good-1", expect=2)).err
    await cli("run", "hi", "-a", "clerk", "--credential", "shop=T")
    assert f"open {mesh.http}/oauth/shop/sign-in" in (await cli("run", "hi", "-a", "clerk", expect=3)).err
    [waiting] = (await cli("runs", "list", "--json")).json[:1]
    assert "not connected" in (await cli("connections")).out
    at_issuer = (await cli("connections", "start", "shop", "--json")).json["url"]
    await cli("connections", "finish", "-", stdin=f"{issuer.consent(at_issuer)}\n".encode())
    await cli("runs", "watch", waiting["id"])
    assert (await cli("connections", "revoke", "shop")).out == "Revoked shop\n"
    waiting = (await cli("run", "hi", "-a", "clerk", "--json", expect=3)).json
    await cli("runs", "answer", waiting["waits"][0]["id"], "-", "--watch", stdin=b"good-2\r\n")
    assert tokens_sent(shop) == ["good-1", issuer.issued[0], "good-2"]


async def test_the_client_and_rest(start_shop, shop):
    mesh = await start_shop({"kind": "caller"})
    async with AsyncClient(mesh.process.grpc_address, mesh.key) as client:
        [wait] = (run := await client.run("hi", agent="clerk", credentials={"shop": "stale"})).waits
        await client.answer(wait.id, "good-1")
        assert (await client.wait(run.id)).output == "done"
    body = {"input": {"content": "hi"}, "options": {"agents": {"allowedAgents": ["clerk"]}}}
    async with httpx2.AsyncClient(base_url=mesh.http, headers=dict(mesh.metadata), timeout=30) as http:
        reply = await http.post("/api/v1/orchestrate", json=body | {"credentials": {"shop": "good-2"}})
    assert (reply.status_code, tokens_sent(shop)) == (200, ["stale", "good-1", "good-2"])


async def test_every_protocol_takes_tokens_in_a_header(start_shop, shop):
    mesh = await start_shop({"kind": "caller"})
    said = {"role": "user", "content": "hi", "id": "one"}
    message = {"messageId": "one", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
    tool_call = {"method": "tools/call", "params": {"name": "clerk", "arguments": {"input": "by MCP"}}}
    bodies = {
        "/v1/chat/completions": {"model": "clerk", "messages": [said]},
        "/v1/responses": {"model": "clerk", "input": "hello"},
        "/agui/clerk": {"threadId": "one", "runId": "one", "messages": [said]},
        "/a2a/clerk/message:send": {"message": message},
        "/mcp": {"jsonrpc": "2.0", "id": 1, **tool_call},
    }
    headers = dict(mesh.metadata) | {"a2a-version": "1.0", "accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(base_url=mesh.http, headers=headers, timeout=30) as http:

        def post(path, tokens):
            return http.post(path, json=bodies[path], headers={"runyard-credentials": tokens})

        # The same request with a fresher token carries this run on.
        assert "sign in to `shop`" in (await post("/v1/chat/completions", "shop=stale")).text
        for path in bodies:
            assert "done" in (await post(path, f"shop=good{path}==")).text
        for tokens in ("good-secret", "good-secret==", "shop=good-secret other=x", "shop=good-secret, other=x"):
            reply = await post("/v1/responses", tokens)
            assert (reply.status_code, "secret" in reply.text) == (400, False)
    assert tokens_sent(shop) == ["stale", *(f"good{path}==" for path in bodies)]


async def test_the_consoles_token_is_fetched_and_renewed(start_mesh, issuer):
    jwt = issuer.client(jwks_url=f"{issuer.url}/jwks", audience="https://runyard.example.com")
    admin = Stubs((mesh := await start_mesh("orchestrator", auth={"jwt": [jwt]})).channel, None).admin

    async def finish(**fields):
        return await admin.FinishSignOn(FinishSignOnRequest(issuer=issuer.url, **fields))

    [option] = (await admin.StartSignOn(StartSignOnRequest(redirect_uri=f"{mesh.http}/oauth/callback"))).options
    with refused("UNAUTHENTICATED", "invalid_grant"):
        await finish(callback_url=issuer.consent(option.url), code_verifier="another browser's")
    first = await finish(callback_url=issuer.consent(option.url), code_verifier=option.code_verifier)
    renewed = await finish(refresh_token=first.refresh_token)
    assert [first.token, first.refresh_token, renewed.token, renewed.refresh_token] == issuer.issued
    for bad in ("", "javascript:alert(1)", "https://a/{b}", "http://elsewhere.example.com/"):
        assert (await admin.StartSignOn(StartSignOnRequest(redirect_uri=bad))).options[0].problem
