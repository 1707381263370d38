"""Each argument of an HTTP tool goes to its place, and stays there."""

import json
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from runyard.kit.errors import StartupError
from runyard.v1 import tool_pb2 as pb
from runyard.v1.message_pb2 import EFFECT_READ, EFFECT_WRITE
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import running_mesh
from tests.tool.calling import call, definitions, error, result


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with ToolEndpoint() as shop:
        order = f"{shop.url}/orders/{{id}}"
        tools = [
            shop.tool("get", method="get", url=f"{order}?v=2", header_arguments={"tag": "If-Match"}),
            shop.tool("find", method="GET", url=f"{shop.url}/find?q={{text}}{{&page}}", bind={"who": "user"}),
            shop.tool("put", method="PUT", url=order, query=["dry"]),
            shop.tool("drop", method="DELETE", url=order),
            shop.tool("form", body="form"),
        ]
        async with running_mesh("tool", data_dir=tmp_path_factory.mktemp("data"), tools={"http": tools}) as mesh:
            yield mesh.peer("ann"), shop


@pytest.fixture
def ann(shared):
    return shared[0]


@pytest.fixture
def shop(shared):
    shared[1].received.clear()
    return shared[1]


@pytest.mark.parametrize(
    ("tool", "arguments", "line", "body"),
    [
        ("get", {"id": 7, "at": [1, True], "no": None}, "GET /orders/7?v=2&at=1&at=true", b""),
        ("get", {"id": "a/b?c#d%2e é"}, "GET /orders/a%2Fb%3Fc%23d%252e%20%C3%A9?v=2", b""),
        ("find", {"text": "a&who=bob", "page": 2.0}, "GET /find?q=a%26who%3Dbob&page=2&who=ann", b""),
        ("put", {"id": "7", "dry": False, "note": None}, "PUT /orders/7?dry=false", b'{"note":null}'),
        ("drop", {"id": "7", "why": "x"}, "DELETE /orders/7?why=x", b""),
        ("form", {"a": "1&b=2", "to": {"city": "Oslo"}}, "POST /form", b"a=1%26b%3D2&to%5Bcity%5D=Oslo"),
    ],
)
async def test_what_goes_out(ann, shop, tool, arguments, line, body):
    await result(ann, tool, arguments)
    (request,) = shop.received
    assert (f"{request.method} {request.path}", request.body) == (line, body)
    kind = {"put": "application/json", "form": "application/x-www-form-urlencoded"}.get(tool)
    assert request.headers.get("content-type") == kind


async def test_only_get_is_a_read(ann, shop):
    listed = await definitions(ann, "get", "dro?")
    assert [(each.effect, each.address) for each in listed.values()] == [
        (EFFECT_READ, f"GET {shop.url}/orders/{{id}}?v=2"),
        (EFFECT_WRITE, f"DELETE {shop.url}/orders/{{id}}"),
    ]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        *(("drop", {"id": text}) for text in ("", ".", "..", "../admin", "a\\..", "..;x")),
        ("drop", {}),
        ("get", {"id": "7", "tag": "a\r\nAuthorization: x"}),
        ("get", {"id": "7", "V": "3"}),
        ("get", {"id": "7", "v[]": "3"}),
    ],
)
async def test_what_would_leave_its_place_is_refused_before_anyone_is_asked(ann, shop, tool, arguments):
    refusal = await error(ann, tool, arguments)
    prepared = await ann.tool.PrepareCall(pb.PrepareCallRequest(tool=tool, arguments_json=json.dumps(arguments)))
    assert "Bad arguments" in refusal and prepared.error == refusal and not shop.received


@given(st.text("a./\\?#%&=:@;2eF \r\né{}", min_size=1, max_size=6))
async def test_any_text_arrives_whole_or_not_at_all(shared, text):
    ann, shop = shared
    shop.received.clear()
    response = await call(ann, "get", {"id": text, "q": text, "tag": text.encode().hex()})
    assert len(shop.received) == (not response.is_error)
    for request in shop.received:
        url = urlsplit(request.path)
        assert list(map(unquote, url.path.split("/"))) == ["", "orders", text]
        assert parse_qsl(url.query) == [("v", "2"), ("q", text)]
        assert request.headers["if-match"] == text.encode().hex()


@pytest.mark.parametrize("tool", ["put", "drop"])
async def test_a_broken_connection_never_repeats_a_write(ann, shop, tool):
    shop.script = [Reply(sever=True)]
    assert (await call(ann, tool, {"id": "7"})).outcome_unknown
    assert len(shop.received) == 1


async def test_a_list_that_goes_on_says_so(ann, shop):
    shop.script = [Reply("[1]", headers={"link": f'<{shop.url}/find?page=2>; rel="next"'})]
    assert await result(ann, "find", {"text": "a"}) == "[This is one page of several. The next is /find?page=2]\n[1]"


@pytest.mark.parametrize(
    "settings",
    [
        {"url": "http://{host}.test/"},
        {"url": "http://shop.test{path}"},
        {"url": "http://shop.test/{+path}"},
        {"header_arguments": {"who": "Authorization"}},
    ],
)
async def test_no_argument_may_be_given_the_host_or_the_key(start_mesh, shop, settings):
    with pytest.raises((StartupError, ValidationError), match="argument"):
        await start_mesh("tool", tools={"http": [shop.tool(**settings)]})
