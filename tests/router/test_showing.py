"""ShowRequest gives the body that each API got, however the attempt had been changed to fit."""

import json

import pytest

from runyard.v1.router_pb2 import GenerateRequest, ShowRequestRequest
from tests.router.apis import APIS, failure
from tests.router.calls import assistant, results, tool_call, user

SCHEMA = '{"type": "object", "properties": {"total": {"type": "number"}}}'


@pytest.mark.parametrize("api", APIS)
async def test_each_attempt_is_shown_as_it_was_sent(rig, api):
    mesh, server = rig
    server.replies += [failure(400, "maximum context length exceeded"), failure(400, "the schema is not supported")]
    messages = [user("Sum it."), assistant(tool_call("a")), results({"a": "row " * 20_000})]
    request = GenerateRequest(models=[f"{api}/m"], messages=messages, output_schema_json=SCHEMA, instructions="Add.")
    request.allowance.tokens = 200_000
    router = mesh.peer().router
    fittings = [
        event.attempt_started.fitting async for event in router.Generate(request) if event.HasField("attempt_started")
    ]
    assert [(bool(each.room), each.schema_in_words) for each in fittings] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    for fitting, sent in zip(fittings, server.received, strict=True):
        shown = await router.ShowRequest(ShowRequestRequest(request=request, fitting=fitting))
        assert (json.loads(shown.request_json), shown.note) == (sent.json, "")
    fitting.model = "gone/m"
    shown = await router.ShowRequest(ShowRequestRequest(request=request, fitting=fitting))
    assert ("Sum it." in shown.request_json, "before it was fitted" in shown.note) == (True, True)
