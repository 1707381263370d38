import asyncio
import json

import httpx2
import jsonschema
import pytest

from runyard.gateway.openapi import document
from runyard.orchestrator.engine import held
from runyard.v1 import memory_pb2, retrieval_pb2, run_pb2
from tests.gateway.wire import ask, client
from tests.support.mesh import eventually
from tests.support.provider import Turn, call
from tests.support.runs import all_events, cancel, create, decide, finished, get, kind, until, watch

PATH = "/api/v1/orchestrate"
SHOP = {"allowedAgents": ["shop"]}


def conforms(body, name):
    jsonschema.validate(body, document() | {"$ref": f"#/components/schemas/{name}"})
    return body


def tools_offered(model):
    return {tool["function"]["name"] for tool in model.requests[-1].get("tools", [])}


async def test_an_answer_and_its_conversations_totals(http, model):
    model.by_turn(call("calculator", expression="25 * 16"), "It is 400.")
    request = ask("What is 25 times 16?", response={"includeIntermediateSteps": True}) | {"conversationId": "a/b"}
    answer = conforms((await http.post(PATH, json=request)).json(), "Answered")
    assert answer["conversationId"] == "a/b"
    assert (answer["message"]["role"], answer["message"]["content"]) == ("assistant", "It is 400.")
    assert answer["message"]["metadata"] == {
        "agentUsed": "adaptive",
        "toolsCalled": ["calculator"],
        "intermediateSteps": [
            {"step": 1, "action": "calculator", "observation": "400"},
            {"step": 2, "action": "model", "observation": "It is 400."},
        ],
    }
    assert answer["metadata"].pop("executionTime") >= 0
    assert answer["metadata"] == {
        "modelUsed": "mock/model",
        "tokensUsed": {"input": 20, "output": 10},
        "estimatedCost": pytest.approx(0.00014),
        "agentActivity": [{"agent": "adaptive", "steps": 2, "toolCalls": 1}],
    }
    totals = conforms((await http.get("/api/v1/conversations/a%2Fb/analytics")).json(), "Analytics")
    assert totals.pop("averageResponseTime") > 0
    assert totals == {
        "conversationId": "a/b",
        "totalMessages": 4,
        "toolUsage": {"calculator": 1},
        "totalTokensUsed": 30,
        "estimatedTotalCost": pytest.approx(0.00014),
        "agentActivity": {"adaptive": {"invocations": 1, "averageSteps": 2}},
    }


async def test_only_an_admin_reads_anothers_totals(http, mesh, request):
    await http.post(PATH, json=ask() | {"conversationId": "mine"})
    path, user = "/api/v1/conversations/mine/analytics", {"user": request.node.name}
    async with client(mesh, (await mesh.user("eve")).key) as eve, client(mesh) as root:
        assert [(await eve.get(path, params=params)).status_code for params in ({}, user)] == [404, 404]
        assert (await root.get(path, params=user)).json()["totalMessages"] == 2


async def test_tools_are_narrowed(http, model):
    await http.post(PATH, json=ask(tools={"allowedTools": ["calculator"]}))
    assert "calculator" in tools_offered(model)
    assert "memory_save" not in tools_offered(model)
    await http.post(PATH, json=ask(tools={"allowedTools": []}))
    assert "calculator" not in tools_offered(model)
    assert (await http.post(PATH, json=ask(tools={"allowedTools": ["refund"]}))).status_code == 403


@pytest.mark.parametrize(
    ("models", "used"),
    [
        ({"preferredModel": "spare/other"}, "spare/other"),
        ({"preferredProvider": "spare"}, "spare/other"),
        ({"preferredProvider": "spare", "preferredModel": "other"}, "spare/other"),
        ({"fallbackModels": ["spare/other"]}, "mock/model"),
    ],
)
async def test_models_are_chosen(http, models, used):
    assert (await http.post(PATH, json=ask(models=models))).json()["metadata"]["modelUsed"] == used


async def test_context_options(http, model, ada):
    header = {"collection": "policies", "name": "refunds.txt"}
    await ada.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(header=header, data=b"Refunds take a week."))

    async def prompt(content, conversation="talk", **options):
        response = await http.post(PATH, json=ask(content, **options) | {"conversationId": conversation})
        assert response.status_code == 200, response.text
        return json.dumps(model.requests[-1]["messages"])

    assert "take a week" not in await prompt("alpha refunds")
    assert "alpha" in await prompt("beta")
    windowed = await prompt("gamma", context={"historyWindow": 2})
    assert ("alpha" in windowed, "beta" in windowed) == (False, True)
    assert "gamma" not in await prompt("delta", context={"includeHistory": False})
    assert "take a week" in await prompt("epsilon", context={"useRag": True, "ragQuery": "refunds"})
    assert "ada@example.com" not in await prompt("ada@example.com", security={"enablePiiFiltering": True})
    await ada.memory.SaveMemory(memory_pb2.SaveMemoryRequest(text="my cat is grey"))
    assert "is grey" in await prompt("my cat is", "new", context={"useMemory": True})


@pytest.mark.parametrize("options", [{"execution": {"maxSteps": 2}}, {"tools": {"maxToolCalls": 1}}])
async def test_a_run_that_meets_a_limit_is_an_error_with_its_ids(http, model, ada, options):
    model.by_turn(call("calculator", expression="1"))
    response = await http.post(PATH, json=ask(**options))
    failure = conforms(response.json(), "Failure")
    assert (response.status_code, failure["reason"].endswith("_LIMIT")) == (422, True)
    assert (await finished(ada, run_pb2.Run(id=failure["runId"]))).conversation_id == failure["conversationId"]


@pytest.mark.parametrize("parallel", [False, True])
async def test_one_steps_tool_calls_go_in_turn_unless_asked(http, model, ada, parallel):
    model.by_turn(Turn(calls=[("calculator", {"expression": each}) for each in "12"]), "Done.")
    answer = (await http.post(PATH, json=ask(execution={"parallelToolExecution": parallel}))).json()
    kinds = [kind(event) for event in await all_events(ada, run_pb2.Run(id=answer["runId"]))]
    assert [each for each in kinds if each.startswith("tool_")][1] == ("tool_started" if parallel else "tool_finished")


async def test_a_providers_refusal_is_a_bad_gateway(http, model):
    model.by_turn(Turn("no thanks", status=400))
    response = await http.post(PATH, json=ask())
    assert (response.status_code, "no thanks" in response.json()["message"]) == (502, True)


async def test_a_run_that_sits_out_an_outage_says_why(start_mesh, provider, monkeypatch):
    monkeypatch.setattr(held, "time_to_retry", lambda *_: 300)
    provider.script = [Turn("melting", status=503)]
    mesh = await start_mesh(**provider.settings)
    user = await mesh.user("ada")
    run = await create(user)
    await until(watch(user, run), "run_delayed")

    async with httpx2.AsyncClient(base_url=mesh.http, headers={"authorization": f"Bearer {user.key}"}) as http:
        delay = conforms((await http.get(f"/api/v1/runs/{run.id}")).json(), "Unfinished")["delay"]
    assert (delay["reason"], delay["message"]) == ("PROVIDER_UNAVAILABLE", "mock/model failed: melting (HTTP 503)")
    assert delay["retryAt"] == (await get(user, run)).delay.retry_time.ToJsonString()


async def test_a_run_that_waits_answers_202_and_its_key_fetches_the_answer(http, model, ada):
    model.by_turn(call("refund"), "Refunded.")
    request = {"json": ask(agents=SHOP) | {"conversationId": "order"}, "headers": {"idempotency-key": "one"}}
    response = await http.post(PATH, **request)
    waiting = conforms(response.json(), "Unfinished")
    assert (response.status_code, waiting["status"]) == (202, "waiting")
    assert response.headers["location"] == f"/api/v1/runs/{waiting['runId']}/events"

    behind = (await http.post(PATH, json=request["json"])).json()
    assert (behind["status"], behind["approvalIds"]) == ("queued", waiting["approvalIds"])
    await cancel(ada, run_pb2.Run(id=behind["runId"]))

    await decide(ada, run_pb2.Approval(id=waiting["approvalIds"][0]))
    answer = (await http.post(PATH, **request)).json()
    assert (answer["runId"], answer["message"]["content"]) == (waiting["runId"], "Refunded.")


async def test_a_cancelled_run_is_a_conflict(http, model, ada):
    model.by_turn(Turn("Hel", hold=asyncio.Event()))
    asking = asyncio.create_task(http.post(PATH, json=ask()))
    await eventually(lambda: model.received)
    [run] = (await http.post("/runyard.v1.OrchestratorService/ListRuns", json={})).json()["runs"]
    await cancel(ada, run_pb2.Run(id=run["id"]))
    assert ((await asking).status_code, (await asking).json()["runId"]) == (409, run["id"])


async def test_labels_reach_the_run(http, model):
    model.by_turn("Hello.")
    labels = {"team": "shop", "beta": ""}
    answer = (await http.post(PATH, json=ask("Hi") | {"labels": labels})).json()
    found = await http.post("/runyard.v1.OrchestratorService/ListRuns", json={"labels": {"team": "shop"}})
    assert [(run["id"], run["labels"]) for run in found.json()["runs"]] == [(answer["runId"], labels)]
    assert (await http.post(PATH, json=ask("Hi") | {"labels": {"team": "x" * 257}})).status_code == 400


async def test_every_field_at_fault_is_named(http):
    request = {"input": {"type": "image"}, "options": {"execution": {"maxSteps": "3"}, "tool": {}}}
    response = await http.post(PATH, json=request)
    assert response.status_code == 400
    assert set(response.json()["fields"]) == {
        "input.type",
        "input.content",
        "options.execution.maxSteps",
        "options.tool",
    }
