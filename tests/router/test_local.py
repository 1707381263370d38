"""The real default model, which is downloaded on first use."""

import json

import pytest

from runyard.router.endpoints import LOCAL_MODEL
from runyard.router.providers.local_worker import model_folder
from runyard.v1.message_pb2 import SPEAKER_USER, Message, Part, Reference
from runyard.v1.router_pb2 import STOP_REASON_LENGTH, GenerateRequest
from tests.support.mesh import refused
from tests.support.provider import HttpServer
from tests.support.runs import of_kind, shown_text


def asking(text, *passages, most=16, **request):
    parts = [Part(reference=Reference(label=str(number), text=text)) for number, text in enumerate(passages, 1)]
    message = Message(speaker=SPEAKER_USER, parts=[*parts, Part(text=text)])
    return GenerateRequest(messages=[message], settings={"max_output_tokens": most}, **request)


async def complete(mesh, request):
    return [response async for response in mesh.router.Generate(request)][-1].completion


class EmptyHub(HttpServer):
    async def respond(self, request, writer):
        self.send(writer, 404, {"error": "Repository not found"}, headers={"x-error-code": "RepoNotFound"})


@pytest.fixture
async def hub(monkeypatch):
    """Stands in for the hub, once the default model is cached."""
    model_folder(LOCAL_MODEL)
    async with EmptyHub() as empty:
        monkeypatch.setenv("HF_ENDPOINT", empty.url)
        yield empty


@pytest.mark.timeout(600)
async def test_it_calls_a_tool_reads_passages_and_can_be_cancelled(start_mesh, hub):
    mesh = await start_mesh()
    events = await mesh.events("Use the calculator to work out 1234 * 5678.", options={"tools": ["calculator"]})
    assert [finished.result for finished in of_kind(events, "tool_finished")] == ["7006652"]
    assert "7006652" in shown_text(events)

    story = mesh.router.Generate(asking("Write a very long story.", most=4000))
    while not (await story.read()).text:
        pass
    story.cancel()
    read = await complete(mesh, asking("What colour is the door?", "The door is purple.", "The roof is red."))
    assert "purple" in read.message.parts[0].text

    cut = await complete(mesh, asking("Write a very long story.", most=3))
    assert (cut.stop_reason, cut.usage.output_tokens, cut.usage.estimated) == (STOP_REASON_LENGTH, 3, False)
    schema = {"properties": {"cold": {"type": "boolean"}}, "required": ["cold"], "additionalProperties": False}
    shaped = await complete(mesh, asking("Is ice cold?", output_schema_json=json.dumps({"type": "object", **schema})))
    assert list(json.loads(shaped.message.parts[0].text)) == ["cold"]
    assert not hub.received


@pytest.mark.timeout(600)
async def test_a_folder_works_and_a_template_that_takes_tools_is_given_them(start_mesh, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for file in model_folder(LOCAL_MODEL).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text("{% if tools %}{{ raise_exception(tools | tojson) }}{% endif %}hi")
    mesh = await start_mesh("router")
    tool = {"name": "lookup", "description": "Finds a parcel.", "input_schema_json": '{"type": "object"}'}
    with refused("INVALID_ARGUMENT", "Finds a parcel."):
        await complete(mesh, asking("hi", models=[f"local/{folder}"], tools=[tool]))


async def test_a_model_that_is_not_there_is_refused_by_name(start_mesh, hub, tmp_path):
    mesh = await start_mesh("router")
    causes = {tmp_path: "tokenizer_config.json", tmp_path / "gone": "no such folder", "acme/unknown": "Not Found"}
    for model, cause in causes.items():
        with refused("FAILED_PRECONDITION", f"cannot load the local model '{model}'", cause):
            await complete(mesh, asking("hi", models=[f"local/{model}"]))
