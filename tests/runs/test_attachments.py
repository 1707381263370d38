"""Attachments travel by reference, which neither a model, a strategy nor a caller may notice."""

import asyncio
import base64
import json
import os

from runyard import ext
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1.message_pb2 import SPEAKER_USER
from runyard.v1.router_pb2 import GenerateRequest
from tests.support.mesh import eventually, refused
from tests.support.runs import apply, create, finished, state


def image(size=300_000):
    return {"name": "a.png", "media_type": "image/png", "data": os.urandom(size)}


def shows(request, attachment):
    return base64.b64encode(attachment["data"]).decode() in json.dumps(request.json)


async def test_the_next_turn_and_an_admins_replay_of_it_show_the_image(start_shop, provider, stores):
    mesh, picture = await start_shop(stores), image()
    provider.by_turn("Seen.")
    ana = await mesh.user("ana")
    await finished(ana, await create(ana, "Look.", agent="shop", conversation_id="c", attachments=[picture]))
    thanks = await finished(ana, await create(ana, "Thanks.", agent="shop", conversation_id="c"))
    await finished(mesh, await mesh.orchestrator.ReplayRun(api.ReplayRunRequest(id=thanks.id)))
    assert [shows(request, picture) for request in provider.received] == [True] * 3


async def test_an_extensions_strategy_is_given_the_data(start_mesh, provider):
    @ext.strategy
    async def measure(run):
        parts = [part for message in await run.context() for part in message.parts]
        return str([len(part.attachment.data) for part in parts if part.HasField("attachment")])

    mesh = await start_mesh(**provider.settings, extensions=[ext.Extension("test", strategies=[measure])])
    await apply(mesh, name="scales", strategy="measure")
    for size, expected in [(10, "[10]"), (20, "[10, 20]")]:
        run = await mesh.run("Weigh.", agent="scales", conversation_id="c", attachments=[image(size)])
        assert run.output == expected


async def test_calls_past_the_limit_wait_their_turn_and_another_tenants_does_not(start_shop, provider):
    held, release = [], asyncio.Event()

    async def answer(body):
        if "Wait." in json.dumps(body):
            held.append(body)
            await release.wait()
        return "Seen."

    mesh, provider.script = await start_shop({"limits": {"attachment_bytes_in_flight": 500_000}}), answer
    runs = [await create(mesh, "Wait.", attachments=[image()]) for _ in range(4)]
    await eventually(lambda: len(held) == 2)
    other = await mesh.user("bob", tenant="other")
    assert state(await finished(other, await create(other, "Look.", attachments=[image()]))) == "SUCCEEDED"
    assert len(held) == 2
    release.set()
    assert [state(await finished(mesh, run)) for run in runs] == ["SUCCEEDED"] * 4


async def test_a_request_of_countless_small_values_is_refused(start_shop):
    mesh = await start_shop()
    with refused("INVALID_ARGUMENT", "INPUT_TOO_LARGE", "100000 values"):
        await create(mesh, history=[{"speaker": SPEAKER_USER, "parts": [{"text": "x"}] * 60_000}])


async def test_no_caller_may_send_a_reference(start_shop):
    mesh, forged = await start_shop(), image(10) | {"stored": {"reference": b"x", "size": 1}}
    with refused("INVALID_ARGUMENT", "BAD_ATTACHMENT"):
        await create(mesh, "Look.", attachments=[forged])
    request = GenerateRequest(messages=[{"speaker": SPEAKER_USER, "parts": [{"attachment": forged}]}])
    with refused("INVALID_ARGUMENT", "BAD_ATTACHMENT"):
        [reply async for reply in mesh.router.Generate(request)]
