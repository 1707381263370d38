import asyncio
import json
from typing import Annotated, Literal, NotRequired, TypedDict

import pytest

from runyard.client import AsyncClient, RunyardError, changes
from runyard.client.functions import Functions
from runyard.v1 import run_pb2
from runyard.v1.message_pb2 import WAIT_KIND_EVENT, WAIT_KIND_QUESTION
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually, running_mesh
from tests.support.provider import ScriptedProvider, Turn, call
from tests.support.proxy import Proxy

WAITING = run_pb2.RunOptions(tools=["ask_user", "sleep", "wait_for_event", "refund"])


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with ScriptedProvider() as model, ToolEndpoint() as endpoint:
        settings = model.settings | {"tools": {"http": [endpoint.tool("refund")]}}
        async with running_mesh(data_dir=tmp_path_factory.mktemp("waits"), **settings) as mesh:
            yield mesh, model, endpoint


@pytest.fixture
def model(shared):
    shared[1].received.clear()
    return shared[1]


@pytest.fixture
def client(shared, connect):
    return connect(shared[0].process.grpc_address, shared[0].key)


def results(model):
    return [message["content"] for message in model.requests[-1]["messages"] if message["role"] == "tool"]


async def test_a_question_a_sleep_an_event_and_an_edit(client, model, shared):
    model.by_turn(
        call("ask_user", question="Which?", options=["red", "blue"]),
        call("sleep", seconds=1),
        call("wait_for_event", name="paid"),
        call("refund", amount=5),
        "Done.",
    )
    run = await client.run("go", options=WAITING)
    [question] = run.waits
    assert (question.kind, question.prompt) == (WAIT_KIND_QUESTION, "Which?")
    with pytest.raises(RunyardError) as refused:
        await client.answer(question.id, "green")
    assert refused.value.fields
    await client.answer(question.id, "blue")
    assert [wait.kind for wait in (await client.wait(run.id)).waits] == [WAIT_KIND_EVENT]
    await client.send_event(run.id, "paid", {"id": 2**70})
    [approval] = (await client.wait(run.id)).waits
    await client.approve(approval.id, arguments={"amount": 3})
    assert (await client.wait(run.id)).output == "Done."
    assert "blue" in results(model)[0] and str(2**70) in results(model)[2]
    assert shared[2].arguments[-1] == {"amount": 3}

    replayed = []
    await client.follow(run.id, into=replayed)
    kinds = [type(change) for change in replayed]
    assert (kinds.count(changes.WaitOpened), kinds.count(changes.WaitClosed), kinds.count(changes.AtRest)) == (4, 4, 0)


async def test_a_follower_rests_only_where_the_run_now_waits_and_steering_moves_it_on(client, model):
    model.script = [call("ask_user", question="First?"), call("ask_user", question="Second?"), "Stopped.", "Next."]
    run = await client.run("go", options=WAITING, conversation_id=(conversation := f"rest-{id(client)}"))
    await client.answer(run.waits[0].id, "yes")
    await client.wait(run.id)
    queued, seen = await client.start("and then?", conversation_id=conversation), {"first": [], "queued": []}

    def rests(name):
        return [(rest.behind, rest.waits[0].prompt) for rest in seen[name] if isinstance(rest, changes.AtRest)]

    following = asyncio.gather(client.follow(run.id, into=seen["first"]), client.follow(queued.id, into=seen["queued"]))
    await eventually(lambda: rests("first") and rests("queued"))
    await client.steer(run.id, "Stop there.")
    await following
    assert (rests("first"), rests("queued")) == ([("", "Second?")], [(run.id, "Second?")])
    assert [each[-1].run.output for each in seen.values()] == ["Stopped.", "Next."]
    with pytest.raises(RunyardError) as late:
        await client.steer(run.id, "Too late.")
    assert late.value.code.name == "FAILED_PRECONDITION"


@pytest.mark.parametrize("way", ["run", "stream", "wait", "watch", "follow"])
async def test_functions_answer_for_the_caller_also_after_rejoining(client, model, way):
    called = []

    def stock(bike: str) -> dict:
        called.append(bike)
        return {"count": 3}

    async def reserve(wait: run_pb2.Wait) -> None:
        called.append(wait.name)
        raise LookupError("none left")

    tools = {"caller_tools": [stock, reserve]}
    model.by_turn(Turn(calls=[("stock", {"bike": "Fjord"}), ("reserve", {})]), call("stock", bike="Dal"), "Sorry.")
    into = {} if way in ("run", "wait") else {"into": []}
    if way in ("run", "stream"):
        await getattr(client, way)("go", **tools, **into)
    else:
        run = await client.wait((await client.start("go", **tools)).id)
        assert (len(run.waits), called) == (2, [])
        await getattr(client, way)(run.id, **tools, **into)
        await getattr(client, way)(run.id, **tools, **into)
    assert sorted(called) == ["Dal", "Fjord", "reserve"]
    assert json.loads(results(model)[0]) == {"count": 3}
    assert "LookupError: none left" in results(model)[1]


async def test_a_function_runs_once_though_its_answer_is_lost_or_refused(shared, model):
    mesh, called = shared[0], []
    async with (
        Proxy(int(mesh.process.grpc_address.rpartition(":")[2])) as proxy,
        AsyncClient(proxy.address, mesh.key) as client,
    ):

        def charge(size: int) -> str:
            called.append(size)
            proxy.losing_replies = size == 1
            return "x" * size

        model.by_turn(call("charge", size=1), call("charge", size=2**25), "Paid.")
        running = asyncio.create_task(client.run("go", caller_tools=[charge]))
        await eventually(lambda: len(model.received) == 2)
        proxy.cut()
        assert ((await running).output, called) == ("Paid.", [1, 2**25])
    assert "The function ran" in results(model)[1]


class Line(TypedDict):
    sku: str
    count: NotRequired[int]


def test_a_function_is_described_by_its_signature():
    def order(lines: list[Line], speed: Annotated[Literal["slow", "fast"], "How soon."], note: str | None = None):
        """Places an order."""

    def odd(when: set[int]): ...

    [tool] = Functions([order]).definitions
    schema = json.loads(tool.input_schema_json)
    assert (tool.name, tool.description, schema["required"]) == ("order", "Places an order.", ["lines", "speed"])
    assert schema["properties"]["lines"]["items"]["required"] == ["sku"]
    assert schema["properties"]["speed"] == {"enum": ["slow", "fast"], "description": "How soon."}
    assert schema["properties"]["note"] == {"anyOf": [{"type": "string"}, {"type": "null"}]}
    for unusable, words in ((odd, "caller tool odd: set"), (lambda: 1, "named function")):
        with pytest.raises(TypeError, match=words):
            Functions([unusable])
