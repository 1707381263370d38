import pytest

from runyard.v1 import agents_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.orchestrator_pb2 import ReplayRunRequest
from tests.support.mesh import refused
from tests.support.runs import finished


async def save_draft(admin, **agent):
    entry = await admin.agents.GetAgent(pb.GetAgentRequest(name=agent["name"]))
    await admin.agents.SaveDraft(pb.SaveDraftRequest(agent=Agent(**agent), etag=entry.etag))


@pytest.mark.parametrize("reference", ["writer", "writer@1"])
async def test_a_team_runs_with_its_members_drafts(admin, member, reference):
    team = Agent(name="team", strategy="sequential", members=[reference])
    await admin.agents.Apply(pb.ApplyRequest(agents=[Agent(name="writer", instructions="old"), team]))
    await save_draft(admin, name="writer", instructions="new")
    assert [(await admin.run("hi", agent=name)).output for name in ("team", "team@drafts")] == ["old", "new"]
    with refused("PERMISSION_DENIED", "drafts"):
        await member.run("hi", agent="team@drafts")
    await save_draft(admin, name="writer", tools=["nope"])
    with refused("INVALID_ARGUMENT", "writer.tools[0]"):
        await admin.run("hi", agent="team@drafts")


async def test_a_replay_keeps_each_members_version_unless_it_names_an_agent(admin):
    team = Agent(name="team", strategy="sequential", members=["writer"])
    await admin.agents.Apply(pb.ApplyRequest(agents=[Agent(name="writer", instructions="old"), team]))
    first = await admin.run("hi", agent="team")
    await admin.agents.Apply(pb.ApplyRequest(agents=[Agent(name="writer", instructions="new")]))
    replays = [await admin.orchestrator.ReplayRun(ReplayRunRequest(id=first.id, agent=name)) for name in ("", "team")]
    assert [(await finished(admin, replay)).output for replay in replays] == ["old", "new"]
