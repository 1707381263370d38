import asyncio
import json
import random
import re

import jsonschema
import pytest

from runyard.gateway.upstream import METHODS, path_of
from tests.gateway.wire import STREAM, ask, client, envelope, messages

JSON = {"content-type": "application/json"}
ROUTES = ["/api/v1/orchestrate", "/runyard.v1.OrchestratorService/ListRuns"]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**31,
    2**70,
    10**400,
    1e308,
    0.5,
    "",
    "\0",
    "\ud800",
    "x" * 5000,
    "NaN",
    "1e999",
    "9" * 30 + "s",
]
ODD_VALUES += [[], [None], [[]], ["\udfff"], [{}], {}, {"\ud800": "\0"}, {"": None}]
ODD_NAMES = ["%00", "%ff", "%ed%a0%80", "x" * 5000, "a%2fb", "-1", "9" * 30, "%0d%0a", "default"]
ODD_HEADERS = {
    "connect-content-encoding": ["gzip", "identity", "none"],
    "connect-protocol-version": ["1", "2", b"\xff"],
    "connect-timeout-ms": ["-1", "0", "soon", "9" * 10, "9" * 5000],
    "content-encoding": ["gzip", "identity", "none"],
    **dict.fromkeys(
        ["idempotency-key", "last-event-id", "runyard-user", "traceparent", "webhook-signature", "webhook-timestamp"],
        (b"\xff", "", "-1", "%00", "9" * 5000),
    ),
}


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        pytest.param(b"{", 400, "not usable JSON", id="cut"),
        pytest.param(b"[]", 400, "JSON object", id="list"),
        pytest.param(b'{"a": "\xff"}', 400, "utf-8", id="latin-1"),
        pytest.param(b'{"a": NaN}', 400, "NaN", id="nan"),
        pytest.param(b"[" * 100_000, 400, "limits.json_depth", id="deep"),
        pytest.param(b"[" + b"[]," * 200_000 + b"0]", 400, "JSON values", id="wide"),
        pytest.param(b" " * (2**20 + 1), 413, "http.max_body_bytes", id="long"),
    ],
)
async def test_a_bad_body_is_refused_with_its_cause(http, path, body, status, words):
    response = await http.post(path, content=body, headers=JSON)
    assert (response.status_code, words in response.json()["message"]) == (status, True), response.text


async def test_text_full_of_punctuation_is_one_value(http):
    query = {"query": '\\",[{' * 100_000}
    assert "query" in (await http.post(ROUTES[1], json=query)).json()["message"]


@pytest.mark.parametrize(
    "path", [*ROUTES, "/api/v1/triggers/default/hook", "/runyard.v1.OrchestratorService/CreateRun"]
)
async def test_a_body_of_unstated_length_is_capped(http, path):
    async def chunks():
        for _ in range(33):
            yield b" " * 2**16

    assert (await http.post(path, content=chunks(), headers=JSON)).status_code == 413


async def test_a_strangers_large_body_is_not_parsed(http):
    for path in ROUTES:
        response = await http.post(path, content=b"[" * 2**17, headers=JSON | {"authorization": "Bearer guess"})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


async def test_wrong_methods_types_and_headers(http):
    for path in ROUTES:
        assert (await http.get(path)).headers["allow"] == "POST"
        assert (await http.post(path, data={"a": "b"})).status_code == 415
        body = ask() if path == ROUTES[0] else {}
        for headers, status in (
            ({"authorization": b"Bearer \xff\t."}, 401),
            ({"authorization": "Bearer " + "x" * 9000}, 400),
            ({"runyard-user": b"\xff"}, 400),
            ({"traceparent": b"\xfe", "x-other": b"\xff"}, 200),
        ):
            assert (await http.post(path, json=body, headers=headers)).status_code == status
    for name in ODD_NAMES:
        for path in (f"/api/v1/runs/{name}/events", f"/api/v1/conversations/{name}/analytics", f"/assets/{name}"):
            assert (await http.get(path)).status_code in (400, 404)
        assert (await http.post(f"/api/v1/triggers/{name}/{name}")).status_code in (400, 401, 404)


def spoiled(schema, schemas, chance, depth=0):
    """A value that follows the schema for a while, and then goes wrong."""
    schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    if depth and (chance.random() < 0.2 or depth > 5 or not (schema.get("properties") or "items" in schema)):
        return chance.choice(ODD_VALUES)
    if "items" in schema:
        return [spoiled(schema["items"], schemas, chance, depth + 1)]
    names = chance.sample(sorted(schema["properties"]), min(chance.randint(1, 2), len(schema["properties"])))
    return {name: spoiled(schema["properties"][name], schemas, chance, depth + 1) for name in names}


async def test_no_odd_value_gives_a_server_error(http):
    described, chance = (await http.get("/api/v1/openapi.json")).json(), random.Random(0)
    for path, operations in described["paths"].items():
        if content := operations.get("post", {}).get("requestBody", {}).get("content", {}).get("application/json"):
            count = 100 if path.endswith(("orchestrate", "CreateRun")) else 5
            bodies = [spoiled(content["schema"], described["components"]["schemas"], chance) for _ in range(count)]
            bodies = [ask() | body for body in bodies] if path == ROUTES[0] else bodies
            sending = [http.post(path, content=json.dumps(body), headers=JSON) for body in bodies]
            for body, response in zip(bodies, await asyncio.gather(*sending), strict=True):
                assert response.status_code < 500, (path, ascii(body)[:300], response.text)


async def test_no_odd_bytes_give_a_server_error_on_any_route(http):
    chance, rpcs = random.Random(0), {path_of(each): each for each in METHODS.values()}
    routes = {path: ["post"] for path in rpcs} | {"/{file}": ["get"], "/assets/{file}": ["get"]}
    for path, operations in (routes | (await http.get("/api/v1/openapi.json")).json()["paths"]).items():
        method = rpcs.get(path)
        framed = method and (method.server_streaming or method.client_streaming)
        for verb in [*operations] * (4 if method and not framed else 25):
            body = chance.choice(
                [chance.randbytes(chance.randint(1, 20)), json.dumps(chance.choice(ODD_VALUES)).encode()]
            )
            codec = chance.choice(["json", "proto"]) if method else "json"
            headers = {"content-type": f"application/{'connect+' if framed else ''}{codec}"}
            headers |= {name: chance.choice(values) for name, values in ODD_HEADERS.items() if chance.random() < 0.15}
            address = re.sub(r"{\w+}", lambda _: chance.choice(ODD_NAMES), path)
            address += f"?{chance.choice(['user', 'afterSequence'])}={chance.choice(ODD_NAMES)}"
            body = bytes([chance.choice([0, 0, 1, 2, 255])]) + envelope(body)[1:] if framed else body
            response = await http.request(verb, address, headers=headers, content=body)
            faulty = response.status_code == 500 or re.search(rb'"code": ?"(internal|unknown)"', response.content)
            assert not faulty, (address[:200], ascii(headers)[:500], body[:200], response.content)


async def test_a_broken_stream_request_is_refused(http):
    for body in (b"", b"\0\0", envelope(b"{"), envelope({}) * 2, b"\0\xff\xff\xff\xff", b"\x80\0\0\0\0", b"\1\0\0\0\0"):
        response = await http.post(path_of(METHODS["OrchestratorService/WatchRun"]), content=body, headers=STREAM)
        [end] = [message async for message in messages(response)]
        assert end["error"]["code"] in ("invalid_argument", "unimplemented", "resource_exhausted")


async def test_the_openapi_document_is_whole_and_true(http):
    response = await http.get("/api/v1/openapi.json")
    described = response.json()
    schemas = described["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/([\w.]+)", response.text)) <= set(schemas)
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
    await http.post(ROUTES[0], json=ask())
    listed = (await http.post(ROUTES[1], json={})).json()
    reply = described["paths"][ROUTES[1]]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(listed, described | reply)
    assert set(listed["runs"][0]) <= set(schemas["runyard.v1.Run"]["properties"])


async def test_the_console_is_served_under_a_strict_policy(http):
    page = await http.get("/")
    assert (page.headers["content-type"].split(";")[0], page.headers["cache-control"]) == ("text/html", "no-cache")
    script = await http.get("/" + re.search(r'assets/[^"]+\.js', page.text)[0])
    assert ("javascript" in script.headers["content-type"], "immutable" in script.headers["cache-control"]) == (
        True,
        True,
    )
    for response in (page, script, await http.get("/assets/..%2f..%2fv1%2frun_pb2.py"), await http.get(ROUTES[0])):
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|http|\*", policy)
        assert (response.headers["x-content-type-options"], "DESCRIPTOR" in response.text[:2000]) == ("nosniff", False)


async def test_cors_is_closed_unless_configured(http, start_mesh):
    async def allowed(http, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        preflight = await http.options(ROUTES[1], headers={"origin": origin, **asking})
        actual = await http.post(ROUTES[1], json={}, headers={"origin": origin})
        return {response.headers.get("access-control-allow-origin") for response in (preflight, actual)}

    assert await allowed(http, "https://app.example.com") == {None}
    async with client(await start_mesh("gateway", http={"cors_origins": ["https://app.example.com/"]}), "key") as open_:
        assert await allowed(open_, "https://app.example.com") == {"https://app.example.com"}
        assert await allowed(open_, "https://other.example.com") == {None}
