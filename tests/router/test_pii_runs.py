import json
import re
import threading

from runyard.router import pii
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Attachment, Message, Part, Reference
from runyard.v1.router_pb2 import GenerateRequest
from tests.router.calls import generate
from tests.support import runs
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import refused
from tests.support.provider import Turn, call, steps_taken

EMAIL, CARD = "ann@example.com", "4111111111111111"


async def test_the_model_never_sees_what_the_tool_is_given(start_mesh, provider):
    def model(body):
        if steps_taken(body):
            return Turn(["Sent. Call +44 20 79", "46 09", "58 or mail desk@exam", "ple.org"], pace=0.01)
        return call("notify", to=re.search(r"\[EMAIL_\w+]", json.dumps(body))[0], card=int(CARD))

    async with ToolEndpoint() as endpoint:
        provider.script, endpoint.script = model, [Reply(f'{{"log": "sent\\nann\\u0040example.com", "card": {CARD}}}')]
        mesh = await start_mesh(**provider.settings, tools={"http": [endpoint.tool("notify", effect="read")]})
        events = await mesh.events(f"Write to {EMAIL}", options={"redact_pii": True, "tools": ["notify"]})
    assert endpoint.arguments == [{"to": EMAIL, "card": int(CARD)}]
    sent = json.dumps(provider.requests)
    assert "example.com" not in sent
    assert CARD not in sent
    assert len(set(re.findall(r"EMAIL_\w+", sent))) == 1
    assert json.loads(provider.requests[1]["messages"][-2]["tool_calls"][0]["function"]["arguments"])["card"][0] == "["
    output = events[-1].run_finished.run.output
    assert re.fullmatch(r"Sent\. Call \[PHONE_\w+] or mail \[EMAIL_\w+]", output)
    assert runs.shown_text(events) == output


async def test_no_search_runs_on_the_event_loop_and_a_broken_stream_shows_no_half(start_mesh, provider, monkeypatch):
    threads, find = set(), pii.find
    monkeypatch.setattr(pii, "find", lambda text: threads.add(threading.current_thread()) or find(text))
    provider.script = [Turn("Mail ann@exa", sever=True), Turn(["Mail desk@exam", "ple.org, or call +44 20 7946 0958"])]
    mesh = await start_mesh("router", **provider.settings)

    outcome = await generate(mesh, "mock/a", "mock/b", redact_pii=True)

    assert re.fullmatch(r"Mail \[EMAIL_\w+], or call \[PHONE_\w+]", outcome.text)
    failure = outcome.kinds.index("attempt_failed")
    assert "".join(event.text for event in outcome.events[:failure]) in ("", "Mail ")
    assert "".join(event.text for event in outcome.events[failure:]) == outcome.text
    assert threads and threading.current_thread() not in threads


async def test_every_part_of_a_request_is_redacted_or_refused(start_mesh, provider):
    mesh, provider.script = await start_mesh("router", **provider.settings), ["ok"]
    schema = json.dumps({"type": "object", "properties": {"to": {"enum": [EMAIL]}, "n": {"maximum": int(CARD)}}})
    picture = Message(speaker=SPEAKER_USER, parts=[Part(attachment=Attachment(media_type="image/png", data=b"png"))])
    request = GenerateRequest(
        redact_pii=True,
        instructions=EMAIL,
        tools=[{"name": "mail", "description": EMAIL, "input_schema_json": schema}],
        messages=[
            picture,
            Message(speaker=SPEAKER_ASSISTANT, parts=[Part(text=EMAIL)]),
            Message(speaker=SPEAKER_USER, parts=[Part(reference=Reference(source=EMAIL, text=EMAIL))]),
        ],
    )
    with refused("INVALID_ARGUMENT", "redact_pii", "attachments"):
        await mesh.router.Generate(request).read()
    request.history_length = 2
    assert [response async for response in mesh.router.Generate(request)][-1].HasField("completion")
    [sent] = provider.requests
    assert json.dumps(sent).count("[EMAIL_") == 6
    assert "image" not in json.dumps(sent)
    assert sent["tools"][0]["function"]["parameters"]["properties"]["n"] == {"maximum": int(CARD)}
