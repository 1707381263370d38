import asyncio
import json

import httpx2
import pytest

from runyard.v1 import run_pb2
from tests.gateway.test_orchestrate import PATH, conforms
from tests.gateway.wire import ask, client
from tests.support.mesh import eventually
from tests.support.provider import call
from tests.support.runs import apply, cancel, create, reaches

PATIENT = {"allowedAgents": ["patient"]}
WAIT_RUN = "/runyard.v1.OrchestratorService/WaitRun"


@pytest.fixture(scope="module", autouse=True)
async def patient(shared):
    await apply(shared[0], name="patient", tools=["ask_user", "sleep", "wait_for_event", "refund"])


async def test_a_run_is_talked_through_every_kind_of_wait(http, model):
    model.by_turn(
        call("ask_user", question="Which?", options=["red", "blue"]),
        call("stock", bike="Fjord"),
        call("sleep", seconds=1),
        call("wait_for_event", name="paid"),
        call("refund", amount=5),
        "Done.",
    )
    tools = [{"name": "stock", "inputSchema": {"type": "object", "required": ["bike"]}}]
    first = await http.post(PATH, json=ask(agents=PATIENT) | {"callerTools": tools})
    run = f"/api/v1/runs/{first.json()['runId']}"
    assert (await http.get(run)).json() == first.json()

    async def next_wait():
        unfinished = conforms((await http.get(f"{run}/wait")).json(), "Unfinished")
        [wait] = unfinished["waits"]
        assert unfinished["approvalIds"] == [wait["id"]] * (wait["kind"] == "approval")
        return wait, f"/api/v1/waits/{wait['id']}/answer"

    wait, path = await next_wait()
    assert (wait["kind"], wait["prompt"], wait["answerSchema"]["enum"]) == ("question", "Which?", ["red", "blue"])
    answers = [("green", "a"), ("red", "b"), ("red", "b"), ("blue", "c")]
    sent = [await http.post(path, json={"answer": text}, headers={"idempotency-key": key}) for text, key in answers]
    assert [response.status_code for response in sent] == [400, 204, 204, 400]

    wait, path = await next_wait()
    assert (wait["kind"], wait["name"], wait["arguments"]) == ("caller_tool", "stock", {"bike": "Fjord"})
    await http.post(path, json={"answer": {"count": 2**70, "note": None}})
    assert (await next_wait())[0]["kind"] == "event"
    await http.post(f"{run}/events", json={"name": "paid", "data": ["in full"]})
    assert (await next_wait())[0]["approval"]["tool"] == "refund"
    model.by_turn("Left alone.")
    assert (await http.post(f"{run}/steer", json={"input": {"content": "No refund."}})).status_code == 204

    answered = conforms((await http.get(f"{run}/wait?includeIntermediateSteps=true")).json(), "Answered")
    assert answered["message"]["content"] == "Left alone."
    assert answered["message"]["metadata"]["intermediateSteps"][0]["action"] == "ask_user"
    told = json.dumps(model.requests[-1]["messages"])
    assert all(words in told for words in (str(2**70), "null", "in full", "No refund."))


async def test_a_stranger_finds_neither_the_run_nor_its_wait(http, mesh, model):
    model.by_turn(call("ask_user", question="Which?"))
    waiting = (await http.post(PATH, json=ask(agents=PATIENT))).json()
    run = f"/api/v1/runs/{waiting['runId']}"
    async with client(mesh, (await mesh.user("stranger")).key) as eve:
        responses = [
            await eve.get(run),
            await eve.get(f"{run}/wait"),
            await eve.post(f"{run}/events", json={"name": "paid"}),
            await eve.post(f"{run}/steer", json={"input": {"content": "Stop."}}),
            await eve.post(f"/api/v1/waits/{waiting['waits'][0]['id']}/answer", json={"answer": "red"}),
        ]
    assert [response.status_code for response in responses] == [404] * 5


async def test_a_wait_for_a_sleeping_run_ends_with_its_caller_or_its_gateway(start_mesh, http, mesh, model, ada):
    def listening():
        return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__.endswith("hung_up")]

    model.by_turn(call("sleep", seconds=3600))
    run = await create(ada, agent="patient")
    await reaches(ada, run, "WAITING")
    for method, path, body in (("GET", f"/api/v1/runs/{run.id}/wait", None), ("POST", WAIT_RUN, {"id": run.id})):
        with pytest.raises(httpx2.ReadTimeout):
            await http.request(method, path, json=body, timeout=0.5)
        await eventually(lambda: not listening())

    gateway = await start_mesh("gateway", peers={"orchestrator": mesh.process.grpc_address})
    async with client(gateway, ada.key) as other:
        asking = asyncio.gather(other.get(f"/api/v1/runs/{run.id}/wait"), other.post(WAIT_RUN, json={"id": run.id}))
        await eventually(lambda: len(listening()) == 2)
        await gateway.stop()
        assert [response.status_code for response in await asking] == [202, 503]
    assert (await cancel(ada, run)).state == run_pb2.RUN_STATE_CANCELLED


async def test_a_model_with_no_price_is_not_passed_off_as_free(http):
    request = ask(models={"preferredModel": "spare/other"}) | {"conversationId": "unpriced"}
    assert (await http.post(PATH, json=request)).json()["metadata"]["unpriced"]
    assert (await http.get("/api/v1/conversations/unpriced/analytics")).json()["unpriced"]
