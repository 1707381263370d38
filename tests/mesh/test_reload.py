import asyncio
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from runyard.ext import Extension, Provider
from runyard.kit.errors import StartupError
from runyard.kit.settings import Settings
from runyard.v1.router_pb2 import Completion
from runyard.v1.tool_pb2 import CheckTokensRequest
from tests.router.calls import assistant, generate
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import eventually, refused
from tests.support.processes import RUNYARD, Server
from tests.support.provider import ScriptedProvider, Turn, call
from tests.support.runs import apply, create, finished, get, pending, state
from tests.tool import calling
from tests.tool.test_mcp import gone, program


async def reload(mesh, **values):
    """With the sections that the mesh started with, but for these."""
    kept = {name: getattr(mesh.settings, name) for name in mesh.settings.model_fields_set}
    return await mesh.process.reload(Settings.model_validate(kept | values))


async def test_a_model_call_ends_on_what_it_began_with(start_mesh, provider):
    mesh, release = await start_mesh("router", **provider.settings), asyncio.Event()
    provider.script = [Turn("old", hold=release, input_tokens=10**6, output_tokens=0)]
    slow = asyncio.create_task(generate(mesh))
    await eventually(lambda: provider.received)
    async with ScriptedProvider(lambda _: Turn("new", input_tokens=10**6, output_tokens=0)) as other:
        assert await reload(mesh, **other.settings | {"prices": {"mock/model": {"input": 7}}}) == []
        new = await generate(mesh)
        release.set()
        old = await slow
        assert [(each.text, round(each.completion.usage.cost_usd)) for each in (old, new)] == [("old", 2), ("new", 7)]
        await reload(mesh, **other.settings, quotas={"daily_model_calls_per_user": 2})
        assert (await generate(mesh)).error.reason == "QUOTA_EXCEEDED"


async def test_a_client_is_kept_while_unchanged_and_closed_after_its_last_call(start_mesh):
    seen, release = [], asyncio.Event()

    class Client:
        def __init__(self, endpoint):
            seen.append("connected")

        async def generate(self, call):
            await release.wait()
            return Completion(message=assistant("done"))

        async def close(self):
            seen.append("closed")

    extension = Extension("own", providers=[Provider("own", Client, free=True)])
    mesh = await start_mesh("router", extensions=[extension], providers={"ours": {"api": "own"}})
    slow = asyncio.create_task(generate(mesh, "ours/model"))
    await eventually(lambda: seen)
    await reload(mesh, models={"fast": "ours/model"})
    await reload(mesh, providers={})
    assert (await generate(mesh, "ours/model")).error.reason == "UNKNOWN_MODEL"
    assert seen == ["connected"]
    release.set()
    assert (await slow).text == "done"
    await eventually(lambda: seen == ["connected", "closed"])


async def test_a_credential_can_be_added(start_mesh):
    mesh, tokens = await start_mesh("tool"), CheckTokensRequest(tokens={"shop": "a token"})
    with refused("INVALID_ARGUMENT", "UNKNOWN_CREDENTIAL"):
        await mesh.peer().tool.CheckTokens(tokens)
    await reload(mesh, credentials={"shop": {"kind": "caller"}})
    await mesh.peer().tool.CheckTokens(tokens)


async def test_a_new_key_does_not_inherit_the_rest_of_a_refused_one(start_mesh, provider):
    async with ScriptedProvider(lambda _: "spare") as spare:
        providers = provider.settings["providers"] | {"spare": spare.settings["providers"]["mock"]}
        mesh = await start_mesh("router", providers=providers, models={"default": ["mock/model", "spare/model"]})
        provider.script = [Turn(status=401), "first"]
        assert (await generate(mesh)).text == "spare"
        await reload(mesh)
        assert (await generate(mesh)).tried == ["spare/model"]
        await reload(mesh, providers=providers | {"mock": providers["mock"] | {"api_key": "mended"}})
        assert (await generate(mesh)).text == "first"
        assert provider.received[-1].headers["authorization"] == "Bearer mended"


@pytest.mark.parametrize("faulty", ["models", "tools"])
async def test_a_fault_in_one_service_changes_neither(start_mesh, provider, faulty):
    mesh, tool = await start_mesh("router", "tool", **provider.settings), {"name": "refund", "url": provider.url}
    good = {"models": {"default": "mock/model", "fast": "mock/model"}, "tools": {"http": [tool]}}
    bad = {"models": {"fast": "nobody/model"}, "tools": {"http": [tool, tool]}}
    with pytest.raises(StartupError, match={"models": "nobody", "tools": "refund"}[faulty]):
        await reload(mesh, **good | {faulty: bad[faulty]})
    assert (await generate(mesh, "fast")).error.reason == "UNKNOWN_MODEL"
    with refused("NOT_FOUND"):
        await calling.definitions(mesh, "refund")
    await reload(mesh, **good)
    assert await calling.definitions(mesh, "refund")


async def test_only_changed_mcp_servers_start_anew(start_mesh):
    mesh = await start_mesh("tool", tools={"mcp": [program("kept"), program("changed")]})

    async def pids():
        answers = await asyncio.gather(*(calling.result(mesh.peer(), f"{name}.who") for name in ("kept", "changed")))
        return [answer.split()[1] for answer in answers]

    before = await pids()
    await reload(mesh, tools={"mcp": [program("changed", env={"GIVEN": "now"}), program("kept")]})
    after = await pids()
    assert after[0] == before[0] and after[1] != before[1]
    await eventually(lambda: gone(before[1]))


async def test_a_write_whose_caller_left_outlasts_the_removal_of_its_tool(start_mesh):
    async with ToolEndpoint([Reply("paid", hold=(release := asyncio.Event()))]) as endpoint:
        mesh = await start_mesh("tool", tools={"http": [endpoint.tool(effect="idempotent")]})
        first = calling.call(mesh.peer(), "refund", call_id="once")
        await eventually(lambda: endpoint.received)
        first.cancel()
        await reload(mesh, tools={})
        await asyncio.sleep(0.2)
        release.set()
        assert await calling.result(mesh.peer(), "refund", call_id="once") == "paid"
        assert len(endpoint.received) == 1


async def test_the_orchestrator_follows_at_once(start_mesh, provider, stores, monkeypatch):
    monkeypatch.setattr("runyard.orchestrator.agents.offerings.REMEMBER_SECONDS", 3600)
    monkeypatch.setattr("runyard.orchestrator.service.RECHECK_SECONDS", 3600)
    async with ToolEndpoint() as old, ToolEndpoint() as new:
        mesh = await start_mesh(tools={"http": [old.tool()]}, **provider.settings, **stores)
        provider.by_turn(call("refund"), "done")
        await apply(mesh, name="clerk", tools=["refund"])
        run = await create(mesh, agent="clerk")
        [card] = await pending(mesh, run)
        await reload(mesh, tools={"http": [new.tool(effect="read")]})

        async def withdrawn():
            return card.id not in [wait.id for wait in (await get(mesh, run)).waits]

        await eventually(withdrawn, 10)
        assert state(await finished(mesh, await create(mesh, agent="clerk"))) == "SUCCEEDED"
        assert (len(old.received), len(new.received)) == (0, 1)


async def test_sighup_reads_the_file_again_and_never_ends_the_process(tmp_path, provider):
    server = Server(tmp_path, "router", **provider.settings)

    async def after_sighup(text, words):
        server.config.write_text(text) if text is not None else server.config.unlink()
        seen = len(server.log)
        server.process.send_signal(signal.SIGHUP)
        await eventually(lambda: words in server.log[seen:])
        return server.log[seen:]

    async def pester():
        status = Path(f"/proc/{server.process.pid}/status")
        await eventually(lambda: int(status.read_text().partition("SigIgn:")[2].split()[0], 16) & 1)
        while "serving" not in server.log:
            server.process.send_signal(signal.SIGHUP)
            await asyncio.sleep(0.02)

    try:
        server.spawn()
        await asyncio.gather(pester(), server.healthy())
        await eventually(lambda: "reloaded" in server.log)
        wanted = server.settings | {"models": {"fast": "mock/model"}, "limits": {"max_steps": 3}}
        await after_sighup(json.dumps(wanted, default=str), "a restart is needed to change limits.max_steps")
        for text, cause in [("modles: {}", "modles"), ("models: {a: b/c}", "b/c"), ("", "empty"), (None, "No such")]:
            said = await after_sighup(text, "reload refused")
            assert server.config.name in said and cause in said
        provider.script = ["still here"]
        assert (await generate(server.stubs, "fast")).text == "still here"
        assert await server.terminate() == 0
    finally:
        await server.close()


async def test_closing_its_terminal_stops_the_server(tmp_path):
    server, (ours, theirs) = Server(tmp_path, "gateway"), pty.openpty()
    server.config.write_text(json.dumps(server.settings, default=str))
    server.process = subprocess.Popen([*RUNYARD, "serve", "gateway", "--config", server.config], stderr=theirs)
    try:
        os.close(theirs)
        await server.healthy()
        os.close(ours)
        server.process.send_signal(signal.SIGHUP)
        await eventually(lambda: not server.alive)
    finally:
        await server.close()
