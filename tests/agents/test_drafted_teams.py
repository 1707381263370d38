import pytest

from runyard.v1 import agents_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from tests.support.mesh import refused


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
