import asyncio
import json
import uuid
from contextlib import asynccontextmanager

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict

from runyard.gateway.protocols.a2a import tasks
from runyard.v1 import run_pb2
from tests.gateway.test_mcp import endpoint, shared, told  # noqa: F401
from tests.support.mesh import eventually
from tests.support.pages import blocks
from tests.support.provider import Turn, call

BINDINGS = pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
CARD = "/.well-known/agent-card.json"


@asynccontextmanager
async def connected(server, key, binding="JSONRPC", streaming=False, agent="shop"):
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {key}"}, timeout=60, verify=False) as http:
        config = ClientConfig(httpx_client=http, streaming=streaming, supported_protocol_bindings=[binding])
        yield await create_client(f"{server.http}/a2a/{agent}", config)


def message(content, to=None, configuration=None, **fields):
    part = {"text": content} if isinstance(content, str) else {"data": content}
    values = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [part], "taskId": to and to.id, **fields}
    return ParseDict({"message": values, "configuration": configuration}, a2a.SendMessageRequest())


async def send(client, request):
    [reply] = [reply async for reply in client.send_message(request)]
    return reply.task


def state(task):
    return a2a.TaskState.Name(task.status.state).removeprefix("TASK_STATE_")


def approval(task, **fields):
    [wait] = MessageToDict(task.status.message.parts[1].data)["waits"]
    return message({"waitId": wait["id"], "decision": "approve", **fields}, task)


def answer_in(updates):
    text = ""
    for update in updates:
        if (piece := update.artifact_update).artifact.artifact_id == "answer":
            text = text * piece.append + piece.artifact.parts[0].text
    return text


async def test_the_card_shows_nothing_to_those_who_may_not_run_the_agent(http):
    card = (await http.get(f"/a2a/shop{CARD}")).json()
    assert (card["name"], card["skills"][0]["description"]) == ("shop", "Refunds.")
    hidden, absent = [await http.get(f"/a2a/{name}{CARD}") for name in ("private", "nobody")]
    assert (hidden.status_code, hidden.text.replace("private", "nobody")) == (404, absent.text)
    assert (await http.get(f"/a2a/shop{CARD}", headers={"authorization": ""})).status_code == 401


@BINDINGS
async def test_a_task_is_talked_through_and_no_retry_repeats_anything(mesh, ada, model, endpoint, binding):  # noqa: F811
    model.by_turn(call("ask_user", question="Which?"), call("ask_user", question="Why?"), call("refund"), "Done.")
    async with connected(mesh, ada.key, binding) as client:

        async def twice(request):
            first, second = [await send(client, request) for _ in range(2)]
            assert first == second
            return first

        task = await twice(message("Refund it."))
        task = await twice(message("The red one.", task))
        assert (state(task), task.status.message.parts[0].text[:4]) == ("INPUT_REQUIRED", "Why?")
        task = await twice(message("It broke.", task))
        for text in ("approve", json.dumps(MessageToDict(approval(task).message.parts[0].data))):
            assert await send(client, message(text, task)) == task
        assert not endpoint.received
        task = await twice(approval(task, arguments={"amount": 3}))
        assert (state(task), task.artifacts[0].parts[0].text) == ("COMPLETED", "Done.")
        said = [each.parts[0].text for each in task.history]
        assert said == ["Refund it.", "Which?", "The red one.", "Why?", "It broke."]
        with pytest.raises(errors.UnsupportedOperationError):
            await send(client, message("More.", task))
        model.by_turn("You are welcome.")
        await send(client, message("Thanks.", contextId=task.context_id))
    assert "Done." in told(model)
    assert endpoint.arguments == [{"amount": 3}]


@BINDINGS
async def test_a_stream_takes_back_void_text_and_can_be_rejoined(mesh, ada, model, binding):
    held = asyncio.Event()
    model.script = [Turn("Void.", sever=True), Turn(["Hello ", "there."], hold=held)]
    async with connected(mesh, ada.key, binding, streaming=True) as client:
        stream, updates = client.send_message(message("Hi.")), []
        while answer_in(updates) != "Hello there.":
            updates.append(await anext(stream))
        await stream.aclose()
        again = client.subscribe(a2a.SubscribeToTaskRequest(id=updates[0].task.id))
        assert state((await anext(again)).task) == "WORKING"
        held.set()
        rest = [update async for update in again]
    assert (answer_in(rest), rest[-2].artifact_update.last_chunk) == ("Hello there.", True)
    assert state(rest[-1].status_update) == "COMPLETED"


async def test_text_steers_a_working_task_once(mesh, ada, model):
    held = asyncio.Event()
    model.script = [Turn("Red.", hold=held), "Blue."]
    async with connected(mesh, ada.key) as client:
        task = await send(client, message("Pick.", configuration={"returnImmediately": True}))
        await eventually(lambda: model.requests)
        steering = message("Not red.", task, {"returnImmediately": True})
        await send(client, steering)
        held.set()
        steering.configuration.return_immediately = False
        for _ in range(2):
            assert (await send(client, steering)).artifacts[0].parts[0].text == "Blue."
    assert told(model).count("Not red.") == 1


async def test_a_task_behind_a_waiting_one_shows_and_answers_its_waits(mesh, ada, model):
    model.script = [call("ask_user", question="Which?"), "First.", "Second."]
    async with connected(mesh, ada.key) as client:
        await send(client, message("One.", contextId="c"))
        queued = await send(client, message("Two.", contextId="c"))
        assert state(queued) == "INPUT_REQUIRED"
        assert (await send(client, message("Red.", queued))).artifacts[0].parts[0].text == "Second."


@BINDINGS
async def test_tasks_are_listed_fetched_and_cancelled_by_their_owner_alone(mesh, ada, model, binding):
    async with connected(mesh, ada.key, binding) as client:
        done = [await send(client, message(text)) for text in "ab"]
        model.by_turn(call("refund"))
        waiting = await send(client, message("c"))
        first = await client.list_tasks(a2a.ListTasksRequest(page_size=2, include_artifacts=True))
        second = await client.list_tasks(a2a.ListTasksRequest(page_size=2, page_token=first.next_page_token))
        assert [task.id for task in (*first.tasks, *second.tasks)] == [waiting.id, done[1].id, done[0].id]
        assert (first.total_size, len(first.tasks[1].artifacts), second.next_page_token) == (3, 1, "")
        needy = await client.list_tasks(a2a.ListTasksRequest(status=a2a.TASK_STATE_INPUT_REQUIRED))
        assert [task.id for task in needy.tasks] == [waiting.id]

        async with connected(mesh, mesh.key, binding) as admin:
            assert not (await admin.list_tasks(a2a.ListTasksRequest())).tasks
        for key, agent in [((await mesh.user("eve")).key, "shop"), (ada.key, "orders")]:
            async with connected(mesh, key, binding, agent=agent) as other:
                for attempt in (
                    other.get_task(a2a.GetTaskRequest(id=waiting.id)),
                    other.cancel_task(a2a.CancelTaskRequest(id=waiting.id)),
                    send(other, approval(waiting)),
                ):
                    with pytest.raises(errors.TaskNotFoundError):
                        await attempt
        assert await client.get_task(a2a.GetTaskRequest(id=waiting.id)) == waiting
        assert state(await client.cancel_task(a2a.CancelTaskRequest(id=waiting.id))) == "CANCELED"
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(a2a.CancelTaskRequest(id=done[0].id))


async def test_parts_arrive_whole_or_are_refused_by_name(http, model):
    async def post(*parts, id="one", **more):
        body = {"message": {"messageId": id, "role": "ROLE_USER", "parts": parts}, **more}
        return await http.post("/a2a/shop/message:send", json=body, headers={"content-type": "application/a2a+json"})

    assert (await post({"data": {"n": 2**70 + 1}}, {"raw": "aGVsbG8=", "filename": "a.txt"})).status_code == 200
    assert all(words in told(model) for words in (str(2**70 + 1), "a.txt", "hello"))
    for response, cause in [
        (await post({"text": "Other."}), "REQUEST_ID_REUSED"),
        (await post({"url": "http://127.0.0.1:1/a.pdf"}, id="two"), "fetches no URL"),
        (await post({"raw": "AAAA", "mediaType": "audio/wav"}, id="two"), "audio/wav"),
        (await post({}, id="two"), "message.parts[0]"),
        (await post(id="two"), "message.parts"),
        (await post({"text": "a"}, configuration={"taskPushNotificationConfig": {"url": "a"}}), "PUSH_NOTIFICATION"),
    ]:
        assert response.status_code == 400
        assert cause in response.text


def spoiled(value):
    """Copies of a JSON value, each with one piece of the wrong kind."""
    yield from (None, "a\0", -1, [1], {"a": 1})
    if isinstance(value, dict):
        yield from (value | {key: bad} for key, inner in value.items() for bad in spoiled(inner))
    elif isinstance(value, list):
        yield from ([bad] for bad in spoiled(value[0]))


async def test_no_malformed_request_of_either_protocol_is_a_server_error(http):
    said = {"messageId": "m", "role": "ROLE_USER", "taskId": "t", "parts": [{"data": {"waitId": "w"}}]}
    called = {"name": "nobody", "arguments": {"input": "a", "conversation_id": "c"}, "_meta": {"progressToken": 1}}
    for path, message in [
        ("/a2a/nobody", {"method": "SendMessage", "params": {"message": said, "configuration": {"historyLength": 1}}}),
        (
            "/a2a/nobody",
            {"method": "ListTasks", "params": {"status": 3, "pageToken": "", "statusTimestampAfter": None}},
        ),
        ("/mcp", {"method": "tools/call", "params": called}),
        ("/mcp", {"result": {"action": "accept"}}),
    ]:
        for body in spoiled({"jsonrpc": "2.0", "id": 1, **message}):
            response = await http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
            assert response.status_code < 500, body


async def test_a_sign_in_is_auth_required_and_its_token_reaches_only_the_tool(mesh, ada, model, endpoint):  # noqa: F811
    model.by_turn(call("pay"), "Paid.")
    async with connected(mesh, ada.key) as client:
        task = await send(client, message("Pay."))
        assert state(await send(client, message("token-as-text", task))) == "AUTH_REQUIRED"
        [wait] = MessageToDict(task.status.message.parts[1].data)["waits"]
        with pytest.raises(errors.InvalidParamsError, match="taskId"):
            await send(client, message({"waitId": wait["id"], "answer": "token-astray"}, contextId=task.context_id))
        task = await send(client, message({"waitId": wait["id"], "answer": "token-as-data"}, task))
    assert (state(task), endpoint.received[0].headers["authorization"]) == ("COMPLETED", "Bearer token-as-data")
    assert "token-as" not in told(model) + str(task)


def test_the_last_version_of_each_of_a_runs_files_is_an_artifact():
    events = [run_pb2.RunEvent(artifact={"name": "a.md", "text": text}) for text in ("old", "new")]
    [artifact] = tasks.task_of(run_pb2.Run(), a2a.TaskStatus(), events).artifacts
    assert (artifact.name, artifact.parts[0].text) == ("a.md", "new")


async def test_the_manuals_programs_work(mesh, ada, model, monkeypatch):
    monkeypatch.setenv("RUNYARD_API_KEY", ada.key)
    printed = []
    for program in blocks("protocols.md", "python")[1:]:
        await asyncio.to_thread(exec, program.replace("http://127.0.0.1:8080", mesh.http), {"print": printed.append})
    assert printed == ["Hello there."] * 2
