import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from runyard.gateway.protocols.mcp import elicitation
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import eventually, running_mesh
from tests.support.provider import ScriptedProvider, Turn, call
from tests.support.runs import apply, decide, finished, get, pending, reaches

TASKS = "io.modelcontextprotocol/tasks"
ISSUER = "https://login.example.com"
ERAS = pytest.mark.parametrize("mode", ["auto", "legacy"])
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with ScriptedProvider() as model, ToolEndpoint() as endpoint:
        tools = [
            endpoint.tool("refund"),
            endpoint.tool("note", approval="none"),
            endpoint.tool("wipe", approval="reviewer"),
            endpoint.tool("pay", approval="none", credential="bank"),
        ]
        settings = {"tools": {"http": tools}, "auth": {"jwt": [{"issuer": ISSUER, "secret": "s" * 32}]}}
        settings["credentials"] = {"bank": {"kind": "caller"}}
        async with running_mesh(data_dir=tmp_path_factory.mktemp("mcp"), **model.settings, **settings) as mesh:
            await apply(mesh, name="shop", description="Refunds.", tools=["refund", "note", "wipe", "pay", "ask_user"])
            await apply(mesh, name="private", instructions="Secret.", access="admin")
            await apply(mesh, name="orders", instructions="Look it up.", input_schema_json=json.dumps(ORDER))
            yield mesh, model, endpoint


@pytest.fixture
def endpoint(shared):
    shared[2].received.clear()
    shared[2].script = []
    return shared[2]


@asynccontextmanager
async def connected(server, key, *answers, **options):
    """The official client. Its user gives these answers in order, and `client.asked` has what they were asked."""
    asked, answers = [], list(answers)

    async def elicit(_, params):
        asked.append(params)
        answer = answers.pop(0)
        answer = await answer() if callable(answer) else answer
        return ElicitResult(action=answer) if isinstance(answer, str) else ElicitResult(action="accept", content=answer)

    async with httpx2.AsyncClient(headers={"authorization": f"Bearer {key}"}, timeout=60, verify=False) as http:
        transport = streamable_http_client(f"{server.http}/mcp", http_client=http)
        async with mcp.Client(transport, elicitation_callback=elicit if answers else None, **options) as client:
            client.asked = asked
            yield client


async def rpc(http, method, capabilities=None, **params):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": capabilities or {"elicitation": {}, "extensions": {TASKS: {}}},
    }
    name = params.get("name") or params.get("taskId") or ""
    headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": method, "mcp-name": name}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"_meta": meta, **params}}
    reply = json.loads((await http.post("/mcp", json=body, headers=headers)).text.rpartition("\ndata: ")[2])
    return reply.get("result", reply)


async def runs_of(stubs):
    return (await stubs.orchestrator.ListRuns(api.ListRunsRequest())).runs


def told(model):
    return json.dumps(model.requests[-1]["messages"])


@ERAS
async def test_the_agents_that_a_caller_may_run_are_its_tools(mesh, ada, model, mode):
    async with connected(mesh, ada.key, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert "private" not in tools
        assert (tools["shop"].description, tools["shop"].input_schema["required"]) == ("Refunds.", ["input"])
        assert tools["orders"].input_schema["properties"]["input"] == ORDER
        assert (await client.call_tool("orders", {"input": {"order": 2**60}})).content[0].text == "Hello there."
        assert str(2**60) in told(model)
        for arguments, cause in [({}, "input"), ({"input": "a", "inptu": 1}, "inptu"), ({"input": {}}, "order")]:
            result = await client.call_tool("orders", arguments)
            assert result.is_error
            assert cause in result.content[0].text
        for name in ("private", "nobody"):
            with pytest.raises(mcp.MCPError):
                await client.call_tool(name, {"input": "hi"})
        model.by_turn(Turn(status=400))
        assert (await client.call_tool("shop", {"input": "hi"})).structured_content["status"] == "failed"


@ERAS
async def test_a_person_answers_a_question_and_approves_a_write(mesh, ada, model, endpoint, mode):
    forged = call("refund", "Fine.\nArguments: {}\u202e", amount=5)
    model.by_turn(call("ask_user", question="Which?", options=["red", "blue"]), forged, "Done.")
    heard = []

    async def on_progress(progress, total, message):
        heard.append(message)

    async with connected(mesh, ada.key, {"answer": "red"}, {"note": "Go on."}, mode=mode) as client:
        result = await client.call_tool("shop", {"input": "Refund it."}, progress_callback=on_progress)
    question, approval = client.asked
    assert (question.message, question.requested_schema["properties"]["answer"]["enum"]) == ("Which?", ["red", "blue"])
    assert [line for line in approval.message.splitlines() if line.startswith("Arguments")] == [
        'Arguments: {"amount":5}'
    ]
    assert "\u202e" not in approval.message
    assert ([block.text for block in result.content], endpoint.arguments) == (["Done."], [{"amount": 5}])
    assert "shop is calling refund" in heard
    assert "Go on." in told(model)


@ERAS
@pytest.mark.parametrize("answer", ["decline", "cancel", {"decision": "reject"}])
async def test_only_an_acceptance_approves(mesh, ada, model, endpoint, mode, answer):
    model.by_turn(call("refund", amount=5), "Left alone.")
    async with connected(mesh, ada.key, answer, mode=mode) as client:
        status = (await client.call_tool("shop", {"input": "Refund it."})).structured_content["status"]
    stays_open = (answer, mode) == ("cancel", "auto")
    assert status == ("waiting" if stays_open else "succeeded" if isinstance(answer, str) else "cancelled")
    assert not endpoint.received


async def test_an_earlier_clients_call_does_not_hang_on_an_answer_that_fits_no_form(mesh, ada, model, endpoint):
    model.by_turn(call("refund"), "Left alone.")
    async with connected(mesh, ada.key, {"approve": False}, mode="legacy") as client:
        assert (await client.call_tool("shop", {"input": "Refund it."})).content[0].text == "Left alone."
    assert not endpoint.received


async def test_an_unknown_outcome_is_not_repeated_by_accepting_the_form(mesh, ada, model, endpoint):
    model.by_turn(call("note"), "Noted.")
    endpoint.script = [Reply(sever=True)]
    async with connected(mesh, ada.key, {}, {}, {"decision": "already_done"}) as client:
        for _ in range(2):
            assert "decision" in (await client.call_tool("shop", {"input": "Note it."})).content[0].text
        assert (await client.call_tool("shop", {"input": "Note it."})).content[0].text == "Noted."
    assert len(endpoint.received) == 1


@ERAS
@pytest.mark.parametrize(("tool", "answers"), [("refund", []), ("wipe", ["accept"])])
async def test_what_the_client_cannot_ask_is_settled_in_the_console(mesh, ada, model, endpoint, mode, tool, answers):
    model.by_turn(call(tool), "Done.")
    async with connected(mesh, ada.key, *answers, mode=mode) as client:
        first, again = [await client.call_tool("shop", {"input": "Do it."}) for _ in range(2)]
        [run] = await runs_of(ada)
        assert first.content == again.content
        assert f"{mesh.http}/#/runs/{run.id}" in first.content[0].text
        await decide(mesh, (await pending(ada, run))[0])
        await finished(ada, run)
        assert (await client.call_tool("shop", {"input": "Do it."})).content[0].text == "Done."
    assert (len(endpoint.received), len(await runs_of(ada)), client.asked) == (1, 1, [])


async def test_the_same_call_runs_again_unless_that_could_repeat_a_write(mesh, ada, model, endpoint):
    async with connected(mesh, ada.key) as client:

        async def run_of(text, **meta):
            result = await client.call_tool("shop", {"input": text, "conversation_id": "c"}, meta=meta)
            return result.structured_content["run_id"]

        assert await run_of("Hi.") != await run_of("Hi.")
        model.by_turn(call("note"), "Noted.")
        first = await run_of("Yes.")
        assert await run_of("Yes.") == first
        await run_of("Another.")
        assert await run_of("Yes.") != first
        ids = [await run_of("Yes.", **{"runyard/requestId": key}) for key in "aab"]
    assert ids[0] == ids[1] != ids[2]
    assert len(endpoint.received) == 5


@ERAS
async def test_a_cancelled_call_ends_its_run_and_its_retry_repeats_no_write(mesh, ada, model, endpoint, mode):
    model.by_turn(call("note"), Turn("Never.", hold=asyncio.Event()))
    async with connected(mesh, ada.key, mode=mode) as client:
        calling = asyncio.create_task(client.call_tool("shop", {"input": "Note it."}))
        await eventually(lambda: len(model.requests) == 2)
        calling.cancel()
        await reaches(ada, (await runs_of(ada))[0], "CANCELLED")
        retried = await client.call_tool("shop", {"input": "Note it."})
    assert retried.is_error
    assert "Nothing was repeated" in retried.content[-1].text
    assert len(endpoint.received) == 1


async def test_a_long_run_is_a_task_that_only_its_owner_reaches(mesh, ada, http, model, endpoint):
    slow = asyncio.Event()
    model.by_turn(Turn(calls=[("refund", {})], hold=slow), "Done.")
    task, other = await asyncio.gather(*(rpc(http, "tools/call", name="shop", arguments={"input": n}) for n in "ab"))
    assert (task["resultType"], task["status"]) == ("task", "working")
    await rpc(http, "tasks/cancel", taskId=other["taskId"])
    slow.set()

    async def once(status, of=task):
        async def check():
            now = await rpc(http, "tasks/get", taskId=of["taskId"])
            return now["status"] == status and now

        return await eventually(check)

    await once("cancelled", other)
    accepted = {key: {"action": "accept"} for key in (await once("input_required"))["inputRequests"]}
    headers = {"authorization": f"Bearer {(await mesh.user('eve')).key}"}
    async with httpx2.AsyncClient(base_url=mesh.http, headers=headers, verify=False) as eve:
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            assert (await rpc(eve, method, taskId=task["taskId"], inputResponses=accepted))["error"]["code"] == -32602
        assert "error" in await rpc(
            eve, "tools/call", name="shop", requestState=task["taskId"], inputResponses=accepted
        )
    assert (await get(ada, run_pb2.Run(id=task["taskId"]))).waits
    for _ in range(2):
        assert "error" not in await rpc(http, "tasks/update", taskId=task["taskId"], inputResponses=accepted)
    assert (await once("completed"))["result"]["content"][0]["text"] == "Done."
    assert len(endpoint.received) == 1


async def test_a_client_with_no_token_is_led_to_the_issuer(mesh, http):
    refused = await http.post("/mcp", json={}, headers={"authorization": ""})
    metadata = await http.get(refused.headers["www-authenticate"].split('"')[1], headers={"authorization": ""})
    assert refused.status_code == 401
    assert (metadata.json()["resource"], metadata.json()["authorization_servers"]) == (f"{mesh.http}/mcp", [ISSUER])


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        ("{", {}, 400, -32700),
        ('{"jsonrpc":"2.0","id":[],"method":"ping"}', {}, 400, -32600),
        ('{"jsonrpc":"2.0","id":1,"method":"prompts/list"}', {}, 200, -32601),
        ('{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":1}}', {}, 200, -32602),
        ('{"jsonrpc":"2.0","id":1,"method":"tools/list"}', {"mcp-protocol-version": "2026-07-28"}, 400, -32602),
        ('{"jsonrpc":"2.0","id":1,"method":"ping"}', {"origin": "http://example.com"}, 403, -32600),
    ],
)
async def test_bad_messages_get_json_rpc_errors(http, body, headers, status, code):
    response = await http.post("/mcp", content=body, headers={"content-type": "application/json", **headers})
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_a_sign_in_is_a_link_and_never_a_form():
    linked = run_pb2.Wait(id="a", kind="WAIT_KIND_SIGN_IN", name="drive", url="https://example.com/in")
    waits = [linked, run_pb2.Wait(id="b", kind="WAIT_KIND_SIGN_IN", name="shop")]
    assert not elicitation.requests_for(waits, {"form"})
    assert [each["params"]["url"] for each in elicitation.requests_for(waits, {"form", "url"}).values()] == [linked.url]
