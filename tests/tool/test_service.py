"""The registry, arguments, results and who may do what."""

import json
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from runyard.ext import Extension, ToolContext, ToolError, tool
from runyard.ext.schemas import compile_schema
from runyard.kit.errors import StartupError
from runyard.v1 import tool_pb2 as pb
from runyard.v1.message_pb2 import (
    APPROVER_NONE,
    APPROVER_OWNER,
    APPROVER_REVIEWER,
    EFFECT_IDEMPOTENT,
    EFFECT_READ,
    EFFECT_WRITE,
)
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import refused, running_mesh
from tests.support.provider import HttpServer
from tests.support.servers import SHARED_DATA, free_port, needs_shared_data
from tests.tool.calling import TRACE, call, definitions, error, result, statuses, traced

REFUND = {
    "type": "object",
    "properties": {"amount": {"type": "number"}, "customer_id": {"type": "string"}, "shop": {"type": "integer"}},
    "required": ["amount", "customer_id"],
}


@dataclass
class Booking:
    day: date
    user: str


@tool(approval="none")
def book(context: ToolContext, day: date, json: Literal["a", "b"] = "a") -> Booking:
    """Books a day.

    Args:
        day: Which one.
    """
    if day.year < 2000:
        raise ToolError("Too early.")
    if json == "b":
        raise RuntimeError("the password is hunter2")
    return Booking(day, context.user)


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with ToolEndpoint() as endpoint:
        bind = {"customer_id": "user", "shop": "vars.shop", "org": "tenant"}
        tools = [
            endpoint.tool("refund", input_schema=REFUND, bind=bind, approval="reviewer", tenants=["default", "acme"]),
            endpoint.tool("look", effect="read", headers={"Authorization": "Bearer key\n"}),
            endpoint.tool("peek", effect="read", approval_when="args.amount > 9", input_schema=REFUND),
            {"name": "closed", "url": f"http://127.0.0.1:{free_port()}/?key=hidden"},
        ]
        settings = {"data_dir": tmp_path_factory.mktemp("data"), "tools": {"http": tools}}
        async with running_mesh("tool", extensions=[Extension("diary", [book])], **settings) as mesh:
            yield mesh, endpoint


@pytest.fixture
def mesh(shared):
    return shared[0]


@pytest.fixture
def endpoint(shared):
    shared[1].received.clear()
    return shared[1]


async def test_definitions(mesh):
    listed = await definitions(mesh)
    assert {name: (each.effect, each.approval, each.builtin) for name, each in listed.items()} == {
        "calculator": (EFFECT_READ, APPROVER_NONE, True),
        "document_search": (EFFECT_READ, APPROVER_NONE, True),
        "memory_search": (EFFECT_READ, APPROVER_NONE, True),
        "memory_save": (EFFECT_IDEMPOTENT, APPROVER_NONE, True),
        "task_create": (EFFECT_WRITE, APPROVER_OWNER, True),
        "web_fetch": (EFFECT_READ, APPROVER_OWNER, True),
        "book": (EFFECT_WRITE, APPROVER_NONE, False),
        "refund": (EFFECT_WRITE, APPROVER_REVIEWER, False),
        "look": (EFFECT_READ, APPROVER_NONE, False),
        "peek": (EFFECT_READ, APPROVER_OWNER, False),
        "closed": (EFFECT_WRITE, APPROVER_OWNER, False),
    }
    for each in listed.values():
        compile_schema(each.input_schema_json)
    acme = await definitions(mesh.peer(tenant="acme"))
    assert [name for name, each in acme.items() if not each.builtin] == ["refund"]
    assert "no tool 'look'" in await error(mesh.peer(tenant="acme"), "look")
    with refused("NOT_FOUND", "did you mean 'refund'"):
        await definitions(mesh, "calculator", "refnud")


async def test_a_key_may_call_only_what_never_needs_approval(mesh, endpoint):
    assert await result(mesh, "calculator", {"expression": "6*7"}, call_id="") == "42"
    for name in ("refund", "peek", "web_fetch", "memory_save", "book"):
        with refused("PERMISSION_DENIED", name):
            await call(mesh, name, effect=EFFECT_READ)
    with refused("NOT_FOUND"):
        await call(mesh, "absent")
    assert not endpoint.received


async def test_bound_arguments(mesh, endpoint):
    peer = mesh.peer("ann", tenant="acme")
    schema = json.loads((await definitions(peer))["refund"].input_schema_json)
    assert schema == {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}
    forged = json.dumps({"amount": 2**53 + 1, "customer_id": 1, "Customer_ID": "bob", "customerId": "bob", "org": "x"})
    request = pb.PrepareCallRequest(tool="refund", arguments_json=forged, vars={"shop": "12"})
    prepared = (await peer.tool.PrepareCall(request)).arguments_json
    for arguments in (prepared, forged):
        await result(peer, "refund", arguments, vars={"shop": "12"})
    expected = {"amount": 2**53 + 1, "customer_id": "ann", "shop": 12, "org": "acme"}
    assert [json.loads(prepared), *endpoint.arguments] == [expected] * 3
    assert "needs vars.shop" in await error(peer, "refund", forged)
    assert "type integer" in await error(peer, "refund", forged, vars={"shop": "twelve"})


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("refund", '{"amount": "5,0"}', '$.amount: "5,0" is not of type "number"'),
        ("refund", "", '"amount" is a required property'),
        ("refund", "[1]", "must be a JSON object"),
        ("refund", '{"amount": ', "not valid JSON"),
        ("refund", '{"amount": 1e999}', "not valid JSON"),
        ("refund", '{"amount": ' + "[" * 100_000, "limits.json_depth"),
        ("refund", json.dumps({"note": "x" * 2**20}), "limits.input_bytes"),
        ("peek", '{"amount": 1, "Amount": 99, "customer_id": ""}', "write 'Amount' as 'amount'"),
        ("refnud", "{}", "did you mean 'refund'"),
    ],
    ids=lambda text: text[:20],
)
async def test_bad_calls_are_results_for_the_model(mesh, endpoint, name, arguments, words):
    peer = mesh.peer()
    assert words in (await peer.tool.PrepareCall(pb.PrepareCallRequest(tool=name, arguments_json=arguments))).error
    assert words in await error(peer, name, arguments)
    assert not endpoint.received


async def test_what_goes_out_and_comes_back(mesh, endpoint):
    latin = {"content-type": "text/plain; charset=latin-1", "set-cookie": "user=ann"}
    endpoint.script = [Reply(b"caf\xe9", headers=latin), Reply(b"\0\xff")]
    assert await result(traced(mesh), "look", "null", call_id="a b") == "café"
    assert await result(mesh, "look", '{"text": "\\ud800\\u0000"}') == "\0\ufffd"
    first, second = endpoint.received
    assert (first.method, first.json, second.json) == ("POST", {}, {"text": "\ufffd\0"})
    assert (first.headers["authorization"], first.headers["idempotency-key"]) == ("Bearer key", "a%20b")
    assert TRACE in first.headers["traceparent"] and "cookie" not in second.headers
    assert "hidden" not in await error(mesh.peer(), "closed")


TEXT = st.text(st.characters(codec=None) | st.sampled_from("\0\ud800"), max_size=8)
VALUES = st.recursive(TEXT | st.integers() | st.floats() | st.none(), lambda inner: st.lists(inner, max_size=2))


@given(
    st.sampled_from(["calculator", "task_create", "book", "refund"]),
    st.dictionaries(
        st.sampled_from(["expression", "title", "description", "day", "amount"]) | TEXT, VALUES, max_size=2
    ),
)
async def test_any_arguments_give_a_result_or_an_error(shared, name, arguments):
    response = await call(shared[0].peer(), name, arguments, vars={"shop": "1"})
    assert response.result and not response.outcome_unknown and "log has the cause" not in response.result


async def test_an_endless_result_is_cut_and_never_asked_for_again(start_mesh):
    class Endless(HttpServer):
        async def respond(self, request, writer):
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 9000000000\r\n\r\n")
            while True:
                writer.write("€".encode() * 20_000)
                await writer.drain()

    async with Endless() as server:
        peer = (await start_mesh("tool", tools={"http": [{"name": "dump", "url": server.url}]})).peer()
        first, again = [await result(peer, "dump", call_id="a") for _ in range(2)]
    text, notice = first.split("\n")
    assert set(text) == {"€"} and 255 * 1024 < len(first.encode()) <= 256 * 1024
    assert "limits.tool_result_bytes" in notice and again == first and len(server.received) == 1


async def test_an_extensions_tool(mesh):
    peer = mesh.peer("ann")
    definition = (await definitions(peer))["book"]
    assert definition.description == "Books a day."
    assert json.loads(definition.input_schema_json)["properties"] == {
        "day": {"type": "string", "format": "date", "description": "Which one."},
        "json": {"type": "string", "enum": ["a", "b"], "default": "a"},
    }
    assert await result(peer, "book", {"day": "2030-01-02"}) == '{"day":"2030-01-02","user":"ann"}'
    assert "valid date" in await error(peer, "book", {"day": "soon"})
    assert await error(peer, "book", {"day": "1999-01-02"}) == "Too early."
    crashed = await call(peer, "book", {"day": "2030-01-02", "json": "b"})
    assert crashed.outcome_unknown and "RuntimeError" in crashed.result and "hunter2" not in crashed.result
    context = ToolContext(tenant="default", user="bob", run_id="", call_id="", vars={})
    assert book(context, date(2030, 1, 2)) == Booking(date(2030, 1, 2), "bob")
    with pytest.raises(TypeError, match="'untyped'"):
        tool()(lambda untyped: None)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"name": "calculator"}, "both the built-in tools and tools.http.0"),
        ({"name": "book"}, "both diary and tools.http.0"),
        ({"name": "git.status"}, "both tools.mcp.0 and tools.http.0"),
        ({"name": "two words"}, "letters"),
        ({"approval_when": "args.amount >"}, "'refund'.*approval_when"),
        ({"bind": {"who": "owner"}}, "'refund'.*user, tenant or vars.NAME"),
        ({"input_schema": {"type": "array"}}, "'refund'.*must be object"),
        ({"input_schema": {"$ref": "other.json"}}, "'refund'.*other.json"),
    ],
)
async def test_faults_stop_the_start(start_mesh, endpoint, settings, words):
    tools = {"http": [endpoint.tool(**settings)], "mcp": [{"name": "git", "command": "true"}]}
    with pytest.raises(StartupError, match=words):
        await start_mesh("tool", tools=tools, extensions=[Extension("diary", [book])])


@needs_shared_data
async def test_real_schemas(start_mesh, endpoint):
    rows = [json.loads(line) for line in (SHARED_DATA / "tool-schemas.jsonl").read_text().splitlines()]
    tools = [endpoint.tool(row["name"], input_schema=row["input_schema"]) for row in rows]
    with pytest.raises(StartupError) as caught:
        await start_mesh("tool", tools={"http": tools})
    invalid = [row["name"] for row in rows if f"tool {row['name']!r}" in str(caught.value)]
    assert invalid == ["calculate_distance", "SQLCompletionAnalyzer.makeProposalsFromObject"]
    valid = [each for each in tools if each["name"] not in invalid]
    listed = await definitions(await start_mesh("tool", tools={"http": valid}))
    assert len(valid) == 29
    for each in valid:
        assert json.loads(listed[each["name"]].input_schema_json) == each["input_schema"]


async def test_health_and_use(start_mesh, stores, endpoint):
    tools = {"http": [endpoint.tool(), {"name": "closed", "url": f"http://127.0.0.1:{free_port()}"}]}
    for _ in range(2):
        mesh = await start_mesh("tool", tools=tools, **stores)
        await result(mesh, "calculator", {"expression": "1"})
        await error(mesh, "calculator", {"expression": "1/0"})
        await result(mesh.peer(tenant="other"), "calculator", {"expression": "1"})
        await mesh.stop()
    found = await statuses(await start_mesh("tool", tools=tools, **stores))
    assert found["calculator"] == pb.ToolStatus(name="calculator", origin="builtin", healthy=True, calls=4, errors=2)
    assert found["refund"].healthy and not endpoint.received
    assert not found["closed"].healthy and "refused" in found["closed"].problem


async def test_a_write_has_a_span_in_the_callers_trace(start_mesh, endpoint, monkeypatch):
    spans = InMemorySpanExporter()
    monkeypatch.setattr("runyard.kit.telemetry._exporter", {"TRACES": spans}.get)
    mesh = await start_mesh("tool", tools={"http": [endpoint.tool()]})
    endpoint.script = [Reply("secret", 404)]
    await error(traced(mesh.peer()), "refund", {"note": "secret"}, call_id="a")
    await mesh.stop()
    (span,) = [each for each in spans.get_finished_spans() if each.name == "execute_tool refund"]
    assert endpoint.received[0].headers["traceparent"] == f"00-{TRACE}-{span.context.span_id:016x}-01"
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "refund",
        "gen_ai.tool.call.id": "a",
        "error.type": "failed",
    }


async def test_tasks_pruning_and_erasure(start_mesh, stores):
    mesh = await start_mesh("tool", **stores)
    ann, bob, foreign = mesh.peer("ann"), mesh.peer("bob"), mesh.peer("ann", tenant="other")
    for peer, key in [(ann, "a"), (ann, "a"), (ann, "b\0"), (bob, "c"), (foreign, "d")]:
        await result(peer, "task_create", {"title": key}, call_id=key[0], run_id=f"run-{key[0]}")

    async def titles(stubs, **request):
        return [task.title for task in (await stubs.tool.ListTasks(pb.ListTasksRequest(**request))).tasks]

    async def recorded(peer, key):
        return "title" in (await peer.tool.SettleCall(pb.SettleCallRequest(call_id=key))).result

    assert await titles(ann) == await titles(mesh, user="ann") == ["b\ufffd", "a"]
    page = await mesh.tool.ListTasks(pb.ListTasksRequest(page_size=1))
    assert page.tasks[0].user == "bob" and await titles(mesh, page_token=page.next_page_token) == ["b\ufffd", "a"]
    with refused("NOT_FOUND"):
        await titles(bob, user="ann")

    await bob.tool.PruneCalls(pb.PruneCallsRequest(run_ids=["run-c", "run-d"]))
    assert await recorded(ann, "a") and not await recorded(bob, "c")
    await mesh.peer(role="admin").tool.EraseToolData(pb.EraseToolDataRequest(user="ann"))
    assert "erased" in (await call(ann, "task_create", {"title": "stale"}, call_id="a")).result
    assert (await titles(mesh), await titles(foreign)) == (["c"], ["d"])
    assert await recorded(foreign, "d") and not await recorded(ann, "a")


@pytest.mark.parametrize("status", [401, 500])
async def test_a_server_that_quotes_a_credential_does_not_give_it_away(start_mesh, status):
    async with ToolEndpoint([Reply("v2 transfer: no key header-secret or query-secret", status)]) as shop:
        headers = {"Authorization": "Bearer header-secret", "Version": "v2"}
        refund = shop.tool(headers=headers, url=f"{shop.url}/?do=transfer&key=query-secret")
        response = await call((await start_mesh("tool", tools={"http": [refund]})).peer(), "refund")
    assert response.result == f"HTTP {status}: v2 transfer: no key [hidden] or [hidden]"


@pytest.mark.parametrize("status", [200, 400])
async def test_no_part_of_a_key_shows_at_the_cut(start_mesh, status):
    key = "K/" + "Z" * 198
    bodies = [*("." * length + key + "." * 900 for length in range(700, 1100, 50)), key * 99, key.replace("/", r"\/")]
    async with ToolEndpoint([Reply(body, status) for body in bodies]) as shop:
        tools = {"http": [shop.tool(headers={"X-Api-Key": key})]}
        peer = (await start_mesh("tool", tools=tools, limits={"tool_result_bytes": 1024})).peer()
        for body in bodies:
            shown = (await call(peer, "refund")).result
            assert not {"K", "Z"} & set(shown) and ("was cut" in shown) == (len(body) > 1024)


async def test_an_echoed_key_is_hidden_in_a_success_and_an_account_is_not(start_mesh):
    async with ToolEndpoint(["account-1234 has header-secret"]) as shop:
        refund = shop.tool(headers={"Authorization": "Bearer header-secret", "Account": "account-1234"})
        response = await call((await start_mesh("tool", tools={"http": [refund]})).peer(), "refund")
    assert response.result == "account-1234 has [hidden]"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Reply("paid", headers={"content-security-policy": "x" * 12_000}), "paid"),
        (Reply("", 204), "Done: HTTP 204, with no body."),
        (
            Reply("PNG", headers={"content-type": "image/png"}),
            "[The reply is image/png, which cannot be shown as text.]",
        ),
    ],
)
async def test_an_unusual_success_is_a_success(start_mesh, reply, expected):
    async with ToolEndpoint([reply]) as shop:
        response = await call((await start_mesh("tool", tools={"http": [shop.tool()]})).peer(), "refund")
    assert (response.result, response.is_error, response.outcome_unknown) == (expected, False, False)
