"""Tools from an OpenAPI description."""

import json
import os
from pathlib import Path

import pytest

from runyard.kit.errors import StartupError
from runyard.v1 import tool_pb2 as pb
from runyard.v1.message_pb2 import APPROVER_NONE, APPROVER_OWNER, APPROVER_REVIEWER, EFFECT_READ, EFFECT_WRITE
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import refused, running_mesh
from tests.tool.calling import definitions, error, result, statuses

SHOP = Path(__file__).with_name("shop.yaml")
GITHUB = os.environ.get("GITHUB_OPENAPI")
# Model-labelled.
GITHUB_QUERIES = {
    "create an issue": "issues/create",
    "list open pull requests of a repository": "pulls/list",
    "merge a pull request": "pulls/merge",
    "read a file from a repository": "repos/get-content",
    "comment on an issue": "issues/create-comment",
    "delete a repository": "repos/delete",
    "add labels to an issue": "issues/add-labels",
    "rerun a failed workflow": "actions/re-run-workflow-failed-jobs",
    "latest release": "repos/get-latest-release",
    "search code": "search/code",
    "who am I, the authenticated user": "users/get-authenticated",
    "fork a repo": "repos/create-fork",
    "close an issue": "issues/update",
    "list branches": "repos/list-branches",
    "star a repository": "activity/star-repo-for-authenticated-user",
    "request reviewers for a pull request": "pulls/request-reviewers",
    "members of an organization": "orgs/list-members",
    "create a gist": "gists/create",
    "compare two commits": "repos/compare-commits",
    "invite a collaborator": "repos/add-collaborator",
}


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with ToolEndpoint() as shop:
        api = {"name": "shop", "spec": SHOP, "base_url": f"{shop.url}/api/", "headers": {"X-Key": "the-shops-key"}}
        api |= {"bind": {"customer_id": "user"}, "tools": {"dropOrder": {"approval": "reviewer"}}}
        async with running_mesh("tool", data_dir=tmp_path_factory.mktemp("data"), tools={"openapi": [api]}) as mesh:
            yield mesh.peer("ann"), shop


@pytest.fixture
def ann(shared):
    return shared[0]


@pytest.fixture
def shop(shared):
    shared[1].received.clear()
    return shared[1]


async def test_what_is_offered_and_what_is_not(ann, shop):
    listed = await definitions(ann, "*.*Order", "shop.[gl]*")
    assert {name: (each.effect, each.approval) for name, each in listed.items()} == {
        "shop.placeOrder": (EFFECT_WRITE, APPROVER_OWNER),
        "shop.replaceOrder": (EFFECT_WRITE, APPROVER_OWNER),
        "shop.dropOrder": (EFFECT_WRITE, APPROVER_REVIEWER),
        "shop.listOrders": (EFFECT_READ, APPROVER_NONE),
        "shop.get_orders_id": (EFFECT_READ, APPROVER_NONE),
    }
    assert listed["shop.dropOrder"].address == f"DELETE {shop.url}/api/orders/{{id}}"
    schema = json.loads(listed["shop.placeOrder"].input_schema_json)
    assert (list(schema["properties"]), schema["required"]) == (["amount", "note", "parts"], ["amount"])
    problems = {name: status.problem for name, status in (await statuses(ann)).items() if not status.healthy}
    assert problems.keys() == {"shop.upload", "shop.elsewhere", "shop.sloppy"}
    assert "multipart" in problems["shop.upload"] and "another file" in problems["shop.elsewhere"]
    for name in ("shop.gone", "shop.x*"):
        with refused("NOT_FOUND"):
            await definitions(ann, name)


@pytest.mark.parametrize(
    ("tool", "arguments", "line", "body"),
    [
        (
            "listOrders",
            {"country": "NO", "ids": [1, "2"], "filter": {"a": 1}, "more": {"b": 2}, "X-Trace": "t"},
            "GET /api/orders?country=NO&ids=1%2C2&filter%5Ba%5D=1&b=2&customerId=ann",
            "",
        ),
        ("placeOrder", {"amount": 5, "note": None}, "POST /api/orders", '{"amount":5,"note":null,"customer_id":"ann"}'),
        ("placeOrder", {"body": {"amount": 5}}, "POST /api/orders", '{"amount":5,"customer_id":"ann"}'),
        ("replaceOrder", {"id": 1, "body": {"id": "2"}}, "PUT /api/orders/1", '{"id":"2"}'),
        ("dropOrder", {"id": "a/b"}, "DELETE /api/orders/a%2Fb", ""),
        ("bill", {"id": "1", "to": "a b"}, "POST /api/orders/1/invoice", "to=a%20b"),
        ("bill", {"id": "1"}, "POST /api/orders/1/invoice", ""),
    ],
)
async def test_what_goes_out(ann, shop, tool, arguments, line, body):
    await result(ann, f"shop.{tool}", arguments)
    (request,) = shop.received
    assert (f"{request.method} {request.path}", request.body.decode()) == (line, body)
    assert (request.headers["x-key"], request.headers.get("x-trace")) == ("the-shops-key", arguments.get("X-Trace"))


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("dropOrder", {"id": "1/invoice"}, "another operation"),
        ("listOrders", {"more": {"customer_id": "bob"}}, "cannot set"),
        ("listOrders", {"X-Key": "mine"}, "X-Key"),
        ("placeOrder", {"amount": 0}, "$.amount"),
        ("placeOrder", {"amount": 1, "parts": [{"parts": [{"name": []}]}]}, "$.parts[0].parts[0].name"),
    ],
)
async def test_what_is_refused(ann, shop, tool, arguments, words):
    assert words in await error(ann, f"shop.{tool}", arguments)
    assert not shop.received


async def test_a_description_from_a_url(start_mesh, endpoint):
    async with ToolEndpoint(lambda _: SHOP.read_text()) as elsewhere:
        moved = SHOP.read_text().replace('"/{version}"', elsewhere.url)
        pages = {"/spec": SHOP.read_text(), "/moved": moved, "/gone": Reply(status=404)}
        endpoint.script = lambda request: pages.get(request.path, "done")
        apis = [{"name": name, "spec": f"{endpoint.url}/{name}"} for name in ("spec", "moved", "gone")]
        apis.append({"name": "apart", "spec": elsewhere.url, "base_url": endpoint.url, "operations": ["list*"]})
        apis = [api | {"headers": {"X-Key": "the-shops-key"}} for api in apis]
        peer = (await start_mesh("tool", tools={"openapi": apis})).peer()
        assert list(await definitions(peer, "apart.*")) == ["apart.listOrders"]
        await result(peer, "spec.dropOrder", {"id": "1"})
        assert "/v1/orders/1" in [request.path for request in endpoint.received]
        for name, words in {"moved.*": "another server", "gone.dropOrder": "HTTP 404"}.items():
            with refused("UNAVAILABLE", words):
                await definitions(peer, name)
    assert all("x-key" in request.headers for request in endpoint.received)
    assert not any("x-key" in request.headers for request in elsewhere.received)


@pytest.mark.parametrize(
    ("settings", "text", "words"),
    [
        ({"tools": {"dropOrdr": {}}}, None, "did you mean 'dropOrder'"),
        ({"operations": ["fetch*"]}, None, "no operation matches"),
        ({"bind": {"client": "user"}}, None, "an argument of no operation"),
        ({"base_url": None}, None, "set base_url"),
        ({}, '{"swagger": "2.0"}', "Swagger 2"),
        ({}, "<html>", "no OpenAPI 3"),
        ({}, "a: [", "neither JSON nor YAML"),
    ],
)
async def test_faults_stop_the_start(start_mesh, tmp_path, settings, text, words):
    (spec := tmp_path / "spec").write_text(text or SHOP.read_text(), "utf-8-sig")
    with pytest.raises(StartupError, match=words):
        await start_mesh(
            "tool", tools={"openapi": [{"name": "a", "spec": spec, "base_url": "http://a.test"} | settings]}
        )


@pytest.mark.skipif(not GITHUB, reason="GITHUB_OPENAPI does not name api.github.com.json")
async def test_githubs_description(start_mesh, endpoint):
    mesh = await start_mesh("tool", tools={"openapi": [{"name": "gh", "spec": GITHUB, "base_url": endpoint.url}]})
    assert len(await definitions(mesh, "gh.*")) > 1000
    first = found = 0
    for query, name in GITHUB_QUERIES.items():
        best = [tool.name for tool in (await mesh.tool.SearchTools(pb.SearchToolsRequest(query=query, limit=10))).tools]
        first, found = first + (best[0] == f"gh.{name}"), found + (f"gh.{name}" in best)
    assert first >= 11 and found >= 17
    await result(mesh.peer(), "gh.repos/get-content", {"owner": "a", "repo": "b", "path": "docs/c.md"})
    assert endpoint.received[0].path == "/repos/a/b/contents/docs%2Fc.md"
