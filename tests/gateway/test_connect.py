import asyncio
import base64
import gzip

import pytest
from google.rpc.error_details_pb2 import ErrorInfo

from runyard.gateway.upstream import METHODS, path_of
from runyard.kit.rpc.handlers import access_of
from runyard.v1 import access_pb2, admin_pb2, memory_pb2, retrieval_pb2
from tests.gateway.wire import STREAM, client, detail, envelope, messages
from tests.support.provider import Turn

WHO = "/runyard.v1.AdminService/WhoAmI"
CREATE = "/runyard.v1.OrchestratorService/CreateRun"
STREAM_RUN = "/runyard.v1.OrchestratorService/StreamRun"
UPLOAD = "/runyard.v1.RetrievalService/UploadDocument"


async def test_every_public_rpc_reaches_its_service_and_needs_a_credential(http):
    del http.headers["authorization"]
    for name, method in METHODS.items():
        if method.server_streaming or method.client_streaming:
            response = await http.post(path_of(method), content=envelope({}), headers=STREAM)
            error = [each async for each in messages(response)][-1]["error"]
        else:
            error = (await http.post(path_of(method), json={})).json()
        assert access_of(method) == access_pb2.ACCESS_PROOF or detail(error, "ErrorInfo")["reason"] == "NO_CREDENTIAL"
        assert error["code"] in ("unauthenticated", "not_found", "invalid_argument"), name


async def test_the_meshs_own_rpcs_have_no_route(http, mesh):
    headers = {"authorization": f"Bearer {mesh.peer().key}"}
    response = await http.post("/runyard.v1.MemoryService/AppendTurn", json={}, headers=headers)
    assert (response.status_code, response.json()["reason"]) == (404, "NO_ROUTE")
    assert "AppendTurn" in memory_pb2.DESCRIPTOR.services_by_name["MemoryService"].methods_by_name


@pytest.mark.parametrize("header", ["Zoë Ü".encode(), "Zo%C3%AB%20%C3%9C"])
async def test_a_service_key_acts_for_a_user_in_binary(http, mesh, header):
    backend = await mesh.user("backend", "service", "acme")
    headers = {"authorization": f"Bearer {backend.key}", "runyard-user": header, "content-type": "application/proto"}
    caller = admin_pb2.WhoAmIResponse.FromString((await http.post(WHO, headers=headers)).content)
    assert (caller.tenant, caller.user) == ("acme", "Zoë Ü")


async def test_a_stream_carries_the_run_its_trace_and_keepalives(http, model):
    quiet, trace_id, seen = asyncio.Event(), "ab" * 16, []
    model.by_turn(Turn("Hello.", hold=quiet))
    headers = STREAM | {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"}
    async with http.stream("POST", STREAM_RUN, content=envelope({"input": "hi"}), headers=headers) as response:
        async for message in messages(response):
            seen.append(message)
            if message == {}:
                quiet.set()
    run = seen[-2]["runFinished"]["run"]
    assert (run["output"], run["traceId"], seen[-1]) == ("Hello.", trace_id, {})


async def test_error_details_are_carried_over(http):
    response = await http.post("/runyard.v1.OrchestratorService/GetRun", json={"id": "a\0"})
    error = response.json()
    assert (response.status_code, error["code"]) == (400, "invalid_argument")
    assert ErrorInfo.FromString(base64.b64decode(error["details"][0]["value"] + "==")).reason == "BAD_REQUEST"
    assert detail(error, "BadRequest")["fieldViolations"][0]["field"] == "id"


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ('{"options": {"limits": {"maxStep": 1}}}', "options.limits.maxStep", "did you mean 'maxSteps'"),
        ('{"options": {"limits": {"maxSteps": 1e30}}}', "options.limits.max_steps", "range"),
        ('{"input": "\\ud800"}', "input", "surrogate"),
        ('{"attachments": [7]}', "attachments", ""),
    ],
)
async def test_bad_json_names_the_field(http, body, field, words):
    response = await http.post(CREATE, content=body, headers={"content-type": "application/json"})
    [violation] = detail(response.json(), "BadRequest")["fieldViolations"]
    assert (response.status_code, violation["field"]) == (400, field)
    assert words in violation["description"]


async def test_a_rate_limit_says_when_to_retry(start_mesh, provider):
    provider.by_turn("Hello.")
    mesh = await start_mesh(**provider.settings, limits={"runs_per_second_per_user": 1})
    async with client(mesh) as http:
        for path, body in ((CREATE, {"input": "hi"}), ("/api/v1/orchestrate", {"input": {"content": "hi"}})):
            responses = await asyncio.gather(*(http.post(path, json=body) for _ in range(6)))
            assert {each.headers["retry-after"] for each in responses if each.status_code == 429} == {"1"}


@pytest.mark.parametrize("ending", [b"", envelope({"data": "AAAA"})[:-3], envelope({"dta": ""})])
async def test_a_document_streams_in_whole_or_not_at_all(http, ada, ending):
    header = {"header": {"collection": "notes", "name": "a.txt"}}
    body = envelope(header) + envelope({"data": base64.b64encode(b"Refunds take a week.").decode()}) + ending
    *_, end = [each async for each in messages(await http.post(UPLOAD, content=body, headers=STREAM))]
    listed = await ada.retrieval.ListCollections(retrieval_pb2.ListCollectionsRequest())
    assert end.get("error", {}).get("code") == ("invalid_argument" if ending else None)
    assert len(listed.collections) == (0 if ending else 1)


async def test_a_compressed_body_is_capped_once_unpacked(http):
    headers = {"content-type": "application/json", "content-encoding": "gzip"}
    assert (await http.post(WHO, content=gzip.compress(b"{}"), headers=headers)).status_code == 200
    response = await http.post(WHO, content=gzip.compress(b" " * 2**22), headers=headers)
    assert (response.json()["code"], str(2**20) in response.text) == ("resource_exhausted", True)
