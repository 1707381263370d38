"""The files in examples/agents, and the manual's files and commands."""

import asyncio
import shlex

import pytest

from runyard.cli.agent_files import AgentFiles
from runyard.cli.main import main
from runyard.v1.tool_pb2 import ListTasksRequest
from tests.strategies.rig import running_rig
from tests.strategies.scenarios import SUM, make_plan, step
from tests.support.pages import ROOT, blocks
from tests.support.provider import call

# An input, the model's turns and the output, for every agent that no other one names.
PLAYS = {
    "quote": ('{"quantity": 12, "unit_price": 3.5}', [SUM, '{"total": 42}'], '{"total": 42}'),
    "two-takes": ("Tides?", ["one", "other", "merged"], "merged"),
    "newsroom": ("Tides?", [call("article", input="Tides"), "report", "draft", "edited", "piece"], "piece"),
    "briefing": ("Risks?", [make_plan(step("a", "document_search", query="risks")), "None."], "None."),
    "feedback": ("It broke.", ['{"complaint": true, "summary": "Broken"}'], "task_"),
}


@pytest.fixture(scope="module")
async def rig(tmp_path_factory):
    async with running_rig(tmp_path_factory.mktemp("data")) as rig:
        yield rig


def exit_code(line):
    with pytest.raises(SystemExit) as ended:
        main(shlex.split(line)[1:])
    return ended.value.code


async def task_titles(rig):
    return [task.title for task in (await rig.mesh.tool.ListTasks(ListTasksRequest())).tasks]


async def test_every_example_agent_runs(rig):
    request, ran = AgentFiles([ROOT / "examples/agents"]).request, set()
    await rig.mesh.agents.Apply(request)
    for name, (text, rig.provider.script, output) in PLAYS.items():
        run = await rig.follow(name, text)
        assert output in run.output, run.error
        ran |= {event.agent for event in rig.events}
    assert ran >= {agent.name for agent in request.agents}
    assert "Broken" in await task_titles(rig)


async def test_the_manual(rig, tmp_path, monkeypatch):
    (tmp_path / "support.yaml").write_text(blocks("agents.md", "yaml")[0])
    (tmp_path / "all.yaml").write_text("---\n".join(blocks("agents.md", "yaml")))
    await rig.mesh.agents.Apply(AgentFiles([tmp_path / "all.yaml"]).request)
    rig.provider.by_turn(SUM, "It is 42.")
    await rig.follow("checked-answer")
    assert "It is 42." in await task_titles(rig)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNYARD_SERVER", rig.mesh.process.grpc_address)
    monkeypatch.setenv("RUNYARD_API_KEY", rig.mesh.key)
    for line in "".join(blocks("agents.md", "sh")).splitlines():
        assert await asyncio.to_thread(exit_code, line) == 0, line
