import os
import subprocess
import sys
from pathlib import Path

import pytest

from runyard.ext import Agent, Extension, Strategy, Trigger, strategy
from runyard.kit.errors import StartupError
from runyard.v1 import agents_pb2 as pb
from runyard.v1.retrieval_pb2 import SearchRequest, SyncSourceRequest
from tests.support import processes
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import refused
from tests.support.pages import ROOT, blocks
from tests.support.provider import call
from tests.support.servers import free_port

WEEKLY = {"name": "weekly", "agent": "assistant", "input": "go", "schedule": {"cron": "0 0 * * MON"}}


def acme(**things):
    return Extension("acme", **things)


async def trigger_names(stubs):
    return [status.trigger.name for status in (await stubs.agents.ListTriggers(pb.ListTriggersRequest())).triggers]


@pytest.mark.parametrize(
    ("extensions", "words"),
    [
        ([acme(strategies=[Strategy("plan", print)])], "strategy 'plan' is defined by both Runyard and acme"),
        ([acme(agents=[Agent(name="a")]), Extension("other", agents=[Agent(name="a")])], "both acme and other"),
        ([acme(triggers=[Trigger(**WEEKLY)]), Extension("other", triggers=[Trigger(**WEEKLY)])], "acme and other"),
        ([acme(agents=[Agent(name="a b")])], "agent 'a b' of extension acme: name"),
        ([acme(agents=[Agent(name="a", strategy="lost")])], "agent 'a' of extension acme.*'lost'"),
        ([acme(agents=[Agent(name="a", members=["lost"])])], "agent 'a' of extension acme.*'lost'"),
        ([acme(agents=[Agent(name="a", tools=["lost"])])], "agent 'a' of extension acme.*'lost'"),
        ([acme(agents=[Agent(name="a", model=["lost/x"])])], "agent 'a' of extension acme.*lost"),
        ([acme(triggers=[Trigger(**WEEKLY | {"agent": "lost"})])], "trigger 'weekly' of extension acme.*'lost'"),
        ([acme(triggers=[Trigger(name="hook", agent="assistant", webhook={})])], "webhook.secret"),
    ],
)
async def test_a_faulty_extension_stops_the_start(start_mesh, extensions, words):
    with pytest.raises(StartupError, match=words):
        await start_mesh("orchestrator", "router", "tool", extensions=extensions)


async def test_an_extension_cannot_take_a_name_that_a_tenant_uses(start_mesh):
    mesh = await start_mesh("orchestrator")
    await mesh.agents.Apply(pb.ApplyRequest(agents=[Agent(name="a")], triggers=[WEEKLY]))
    await mesh.stop()
    for extension in (acme(agents=[Agent(name="a")]), acme(triggers=[Trigger(**WEEKLY)])):
        with pytest.raises(StartupError, match=r"extension acme.*tenant 'default'"):
            await start_mesh("orchestrator", extensions=[extension])


async def test_it_starts_while_peers_are_down_and_its_triggers_leave_with_it(start_mesh, stores):
    extension = acme(agents=[Agent(name="a", tools=["calculator"])], triggers=[Trigger(**WEEKLY)])
    peers = {"tool": f"127.0.0.1:{free_port()}"}
    mesh = await start_mesh("orchestrator", extensions=[extension], peers=peers, **stores)
    assert await trigger_names(mesh) == ["weekly"]
    with refused("FAILED_PRECONDITION", "extension"):
        await mesh.agents.DeleteTrigger(pb.DeleteTriggerRequest(name="weekly"))
    await mesh.stop()
    assert await trigger_names(await start_mesh("orchestrator", **stores)) == []


async def test_a_strategy_that_returns_no_text_fails_its_run(start_mesh):
    @strategy
    async def mute(run):
        pass

    mesh = await start_mesh(extensions=[acme(strategies=[mute], agents=[Agent(name="a", strategy="mute")])])
    assert "returned NoneType" in (await mesh.run(agent="a")).error.message


async def test_the_manuals_extension(start_mesh, provider):
    page = {}
    exec(*blocks("extensions.md", "python"), page)
    mesh = await start_mesh(extensions=[page["extension"]], **provider.settings)
    provider.script = ["no", "yes", "yes", call("word_count", text="a b c"), "three"]
    assert (await mesh.run(agent="jury")).output == "yes"
    assert "3" in [event.tool_finished.result for event in await mesh.events(agent="counter")]
    assert blocks("extensions.md", "toml")[0] in (ROOT / "examples/extension/pyproject.toml").read_text()


@pytest.mark.timeout(600)
async def test_the_example_package_in_a_clean_environment(tmp_path, provider, monkeypatch):
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "venv/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, tmp_path / "venv"], check=True)
    packages = ["-c", ROOT / "constraints.txt", ROOT, ROOT / "examples/extension"]
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *packages], check=True)
    monkeypatch.setattr(processes, "RUNYARD", [python.with_name("runyard")])
    monkeypatch.delitem(os.environ, "PYTHONPATH", raising=False)

    async with ScriptedEmbeddings() as embeddings:
        settings = embeddings.settings(**provider.settings)
        settings["providers"]["shout"] = {"api": "command", "options": {"command": ["tr", "a-z", "A-Z"]}}
        async with processes.Server(tmp_path, **settings) as server:
            stubs = server.stubs
            provider.script = [call("on_call", day="2026-01-05"), "checked"]
            events = await stubs.events(agent="oncall")
            assert [event.tool_finished.result for event in events if event.HasField("tool_finished")] == ["platform"]
            assert events[-1].run_finished.run.output == "checked"
            assert "WHO IS IT?" in (await stubs.run("who is it?", options={"models": ["shout/any"]})).output
            async for _ in stubs.retrieval.SyncSource(SyncSourceRequest(source="runbooks", collection="ops")):
                pass
            found = await stubs.retrieval.Search(SearchRequest(collection="ops", query="full disk"))
            assert found.hits[0].document == "disk-full.md"
            assert await trigger_names(stubs) == ["handover"]
