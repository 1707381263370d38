"""GetModelRequest gives what the provider got."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from runyard.testing.crashes import Crash, crashes
from runyard.v1 import orchestrator_pb2 as api
from tests.memory.conftest import start_desk  # noqa: F401
from tests.support.mesh import refused
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, decide, finished, of_kind, pending, steer, until, watch

PICTURE = {"name": "7", "media_type": "image/png", "data": b"\x89PNG" * 5000}


async def export(stubs, run):
    return await stubs.orchestrator.ExportRun(api.ExportRunRequest(id=run.id))


async def shown(stubs, run):
    steps = dict.fromkeys(event.step for event in (await export(stubs, run)).events if event.HasField("model_started"))
    asked = (api.GetModelRequestRequest(run_id=run.id, step=step) for step in steps)
    return [await stubs.orchestrator.GetModelRequest(each) for each in asked]


async def exact(stubs, run):
    requests = await shown(stubs, run)
    assert {each.note for each in requests} == {""}
    return [json.loads(each.request_json) for each in requests]


async def test_it_holds_across_history_members_attachments_steering_and_a_wait(start_shop, provider):
    mesh = await start_shop()
    await apply(mesh, name="team", strategy="sequential", members=["assistant", "shop"])
    provider.script = ["Hello.", "Passed on.", call("calculator", expression="1+1"), "Two."]
    await mesh.run(agent="shop", conversation_id="c")
    run = await mesh.run("Look.", agent="team", attachments=[PICTURE], options={"limits": {"max_total_tokens": 90_000}})
    assert await exact(mesh, run) == provider.requests[1:]
    exported = await export(mesh, run)
    assert (list(exported.model_requests), exported.attachments[0].data) == (await shown(mesh, run), PICTURE["data"])

    provider.received.clear()
    provider.script = [call("refund", order=1), call("refund", order=2), "Done."]
    run = await create(mesh, agent="shop", conversation_id="c")
    await pending(mesh, run)
    await steer(mesh, run, "The other order.")
    await until(watch(mesh, run), "steering_heard")
    await decide(mesh, *await pending(mesh, run))
    await finished(mesh, run)
    assert await exact(mesh, run) == provider.requests


async def test_it_is_redacted_has_no_credential_and_is_for_admins(start_shop, provider):
    settings = provider.settings
    settings["providers"]["mock"] |= {"api_key": "sk-not-shown", "options": {"seed": 1, "gateway": {"token": "t0k"}}}
    mesh = await start_shop(settings)
    ann = await mesh.user("ann")
    provider.script = ["ok"]
    run = await ann.run("Write to ann@example.com", agent="shop", options={"redact_pii": True})
    [request] = await exact(mesh, run)
    assert request == provider.requests[0] | {"gateway": {"token": "[secret]"}}
    assert "ann@example.com" not in str(request)
    assert not (await export(ann, run)).model_requests
    with refused("PERMISSION_DENIED"):
        await shown(ann, run)
    with refused("NOT_FOUND", "no model step"):
        await mesh.orchestrator.GetModelRequest(api.GetModelRequestRequest(run_id=run.id, step="@context"))


async def test_it_holds_across_compaction(start_desk, provider):  # noqa: F811
    mesh, pages = await start_desk(), iter(range(12))

    def model(body):
        if "Write the new summary" in str(body):
            return "A summary."
        return "Done." if (page := next(pages, None)) is None else call("read", page=page)

    provider.script = model
    run = await mesh.run(agent="desk")
    assert of_kind((await export(mesh, run)).events, "context_compacted")
    assert await exact(mesh, run) == provider.requests


@pytest.mark.parametrize("sequence", [3, 6, 7])
async def test_it_holds_across_a_takeover(start_shop, provider, sequence):
    mesh = await start_shop({"lease_seconds": 1})
    provider.by_turn(call("calculator", expression="1+1"), call("calculator", expression="2+2"), "Done.")
    with crashes({"c": Crash(sequence, True)}):
        run = await mesh.run(agent="shop", conversation_id="c")
    assert run.takeovers == 1
    assert await exact(mesh, run) == list({json.dumps(each): each for each in provider.requests}.values())


async def test_it_says_when_it_cannot_be_sure(start_shop, provider):
    mesh = await start_shop()
    provider.script = [Turn("Half", hold=(hold := asyncio.Event()))]
    run = await create(mesh, agent="shop")
    await until(watch(mesh, run), "text_delta")
    assert "No attempt" in (await shown(mesh, run))[0].note
    hold.set()
    await finished(mesh, run)
    await mesh.stop()
    settings = provider.settings | {"data_dir": mesh.settings.data_dir}
    settings["providers"]["mock"] |= {"options": {"seed": 2}}
    assert "has changed" in (await shown(await start_shop(settings), run))[0].note


async def test_storage_grows_with_the_steps_and_not_with_their_square(start_desk, provider):  # noqa: F811
    mesh, sizes = await start_desk(window=1_000_000, page_size=200), []
    for steps in (8, 32):
        provider.script = [*(call("read", page=page) for page in range(steps)), "Done."]
        run = await mesh.run(agent="desk")
        with closing(sqlite3.connect(mesh.settings.data_dir / "runyard.db")) as database:
            sizes += database.execute("SELECT sum(length(batch)) FROM run_log WHERE run_id = ?", [run.id]).fetchone()
    assert sizes[1] < 4 * sizes[0]
