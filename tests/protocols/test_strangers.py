"""Every route of every protocol, walked by those who have no business there."""

import importlib
import itertools
import json
import random
import re
from unittest.mock import MagicMock

import httpx2
import pytest

from runyard.gateway import protocols
from tests.gateway.test_guards import ODD_NAMES, ODD_VALUES
from tests.gateway.wire import client
from tests.support.provider import Turn
from tests.support.runs import apply, create, get, open_waits

SECRET = "the code is 4711"


def every_route():
    for package in protocols.packages():
        for route in importlib.import_module(f"{package}.routes").routes(MagicMock()):
            yield from ((method, route.path) for method in sorted((route.methods or {"GET", "POST"}) - {"HEAD"}))


def address(path, run_id="run_1", name="shop"):
    known = {"name": name, "agent": name, "key": f"{run_id.removeprefix('run_')}b"}
    return re.sub(r"{(\w+)(:\w+)?}", lambda match: known.get(match[1], run_id), path)


def requests_about(run):
    """Bodies that name the run and its waits, in each protocol's way."""
    response, user = f"resp_{run.id.removeprefix('run_')}f", {"id": "1", "role": "user", "content": "yes"}
    yield {"model": "shop", "input": "yes", "previous_response_id": response}
    for wait in run.waits:
        told = {"role": "assistant", "content": f"/#/runs/{run.id}?wait={wait.id}"}
        result = {"id": "2", "role": "tool", "tool_call_id": wait.id, "content": "yes"}
        thread = {"threadId": run.conversation_id, "runId": "1"}
        yield {"model": "shop", "messages": [user, told, user], "input": [user, told, user]}
        yield {"model": "shop", "messages": [user, result], "input": [user, result]} | thread
        yield {"messages": [], "resume": [{"interruptId": wait.id, "status": "resolved", "payload": True}]} | thread
    message = {"messageId": "1", "taskId": run.id, "role": "ROLE_USER", "parts": [{"text": "yes"}]}
    yield {"message": message}
    for method in (
        "GetTask",
        "ListTasks",
        "CancelTask",
        "SubscribeToTask",
        "tasks/get",
        "tasks/result",
        "tasks/cancel",
    ):
        yield {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": run.id, "taskId": run.id}}
    yield {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer guess"}])
async def test_no_route_serves_a_caller_without_a_key(shop, headers):
    async with httpx2.AsyncClient(base_url=shop.mesh.http, headers=headers) as http:
        for method, path in every_route():
            response = await http.request(method, address(path), json={})
            if not path.startswith("/.well-known/"):
                assert (response.status_code, "www-authenticate" in response.headers) == (401, True), path
            assert "Be a shop" not in response.text


@pytest.mark.parametrize(("tenant", "role"), [("default", "member"), ("rival", "admin")])
async def test_no_route_shows_or_moves_anothers_run(shop, ada, model, writes, tenant, role):
    waiting = Turn(SECRET, [("refund", {}), ("ask_user", {"question": SECRET}), ("mine", {})])
    model.script = lambda body: waiting if SECRET in str(body["messages"]) else "Hello."
    run = await create(ada, SECRET, agent="shop", caller_tools=[{"name": "mine"}])
    await open_waits(ada, run, 3)
    run, stranger = await get(ada, run), await shop.mesh.user("eve", role, tenant)
    if role == "admin":
        await apply(stranger, name="shop")
    async with client(shop.mesh, stranger.key) as http:
        for method, path in every_route():
            for body in requests_about(run) if method == "POST" else [None]:
                headers = {"accept": "application/json, text/event-stream", "a2a-version": "1.0"}
                response = await http.request(method, address(path, run.id), json=body, headers=headers)
                assert (response.status_code < 500, "4711" in response.text) == (True, False), (path, body)
    assert (await get(ada, run), writes.received) == (run, [])


def spoiled(value, chance):
    """A copy in which one value is odd."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(ODD_VALUES)
    copy, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(value[key], chance)
    return copy


async def test_no_odd_value_gives_a_server_error(http):
    tool = {"type": "function", "name": "a", "description": "", "parameters": {"type": "object"}}
    calls = [{"id": "1", "type": "function", "function": {"name": "a", "arguments": "{}"}}]
    file = {"type": "file", "file": {"filename": "a.txt", "file_data": "aGk="}}
    before = [{"id": "1", "role": "assistant", "tool_calls": calls}]
    before += [{"id": "2", "role": "tool", "tool_call_id": "1", "content": "x"}]
    shape = {"type": "json_schema", "name": "a", "schema": {"type": "string"}}
    common = {"model": "none", "tools": [tool], "tool_choice": tool, "temperature": 1, "user": "u", "n": 1}
    said = [*before, {"role": "user", "content": [file]}]
    bodies = {
        "/v1/chat/completions": common | {"messages": said, "response_format": shape, "max_tokens": 9},
        "/v1/responses": common | {"input": said, "text": {"format": shape}, "previous_response_id": None},
        "/agui/none": {"threadId": "t", "runId": "r", "tools": [tool], "state": {}, "resume": []}
        | {"messages": [*before, {"id": "3", "role": "user", "content": [{"type": "text", "text": "hi"}]}]},
    }
    chance = random.Random(0)
    for path, body in [*bodies.items()] * 120:
        text = json.dumps(spoiled(body, chance))
        response = await http.post(path, content=text, headers={"content-type": "application/json"})
        assert 400 <= response.status_code < 500, (path, text[:1000])
    for (method, path), name in itertools.product(every_route(), ODD_NAMES):
        assert (await http.request(method, address(path, name, name), json={})).status_code < 500, (path, name)
