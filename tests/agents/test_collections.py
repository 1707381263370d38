"""An agent's collections are the ones that its author meant."""

import json

import pytest

from runyard.v1 import agents_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.retrieval_pb2 import DeleteCollectionRequest, ShareCollectionRequest
from tests.retrieval.calls import ingest
from tests.support.mesh import refused
from tests.support.provider import call

DESK = Agent(name="desk", context={"collections": ["policies"]})


@pytest.fixture
async def mesh(admin):
    await ingest(admin, "true.txt", "Refunds take thirty days.", "policies")
    return admin


async def share(mesh, shared=True):
    return await mesh.retrieval.ShareCollection(ShareCollectionRequest(collection="policies", shared=shared))


async def test_publishing_and_deleting_tell_of_collections_that_runs_would_miss(mesh, member):
    misspelt = Agent(name="desk", context={"collections": ["*", "polices"]})
    with refused("INVALID_ARGUMENT", "agents[0].context.collections[1]", "did you mean 'policies'"):
        await mesh.agents.Apply(pb.ApplyRequest(agents=[misspelt]))
    [problem] = (await mesh.agents.ValidateAgent(pb.ValidateAgentRequest(agent=misspelt))).problems
    assert problem.field == "context.collections[1]"

    await mesh.agents.SaveDraft(pb.SaveDraftRequest(agent=DESK))
    for reply in (
        await mesh.agents.ValidateAgent(pb.ValidateAgentRequest(agent=DESK)),
        await mesh.agents.PublishAgent(pb.PublishAgentRequest(name="desk")),
        await mesh.agents.Apply(pb.ApplyRequest(agents=[DESK], validate_only=True)),
    ):
        assert "not shared" in reply.warnings[0].message
    await share(mesh)
    assert not (await mesh.agents.Apply(pb.ApplyRequest(agents=[DESK]))).warnings

    await ingest(member, "twin.txt", "Refunds take a year.", "policies")
    assert not (await member.retrieval.DeleteCollection(DeleteCollectionRequest(collection="policies"))).notices
    with refused("FAILED_PRECONDITION", "COLLECTION_IN_USE", "'desk'"):
        await mesh.retrieval.DeleteCollection(DeleteCollectionRequest(collection="policies"))
    assert "'desk'" in (await share(mesh, False)).notices[0]
    deleted = await mesh.retrieval.DeleteCollection(DeleteCollectionRequest(collection="policies", force=True))
    assert "'desk'" in deleted.notices[0]
    with refused("INVALID_ARGUMENT", "no collection 'policies'"):
        await mesh.agents.RollBackAgent(pb.RollBackAgentRequest(name="desk", version=1))


async def test_a_private_twin_does_not_hide_an_agents_collection(rig, mesh, member):
    await ingest(member, "twin.txt", "Refunds take a year.", "policies")
    await share(mesh)
    await mesh.agents.Apply(
        pb.ApplyRequest(agents=[Agent(name="desk", tools=["document_search"], context=DESK.context)])
    )
    seen = []

    def model(body):
        seen.append(json.dumps(body["messages"][-1]))
        return "Done." if body["messages"][-1]["role"] == "tool" else call("document_search", query="refunds")

    rig.provider.script = model
    await member.run("Refunds?", agent="desk")
    await member.run("Refunds?", agent="desk", options={"context": {"collections": ["policies"]}})
    assert [("thirty days" in text, "a year" in text) for text in seen] == [(True, False)] * 2 + [(False, True)] * 2


@pytest.mark.parametrize("strategy", ["sequential", "parallel", "graph"])
async def test_a_teams_collections_are_searched_by_its_members(rig, mesh, strategy):
    shape = {"graph": {"nodes": [{"id": "a", "member": "inner"}]}} if strategy == "graph" else {"members": ["inner"]}
    inner = Agent(name="inner", strategy="sequential", members=["writer"])
    team = Agent(name="team", strategy=strategy, context=DESK.context, **shape)
    await mesh.agents.Apply(pb.ApplyRequest(agents=[Agent(name="writer"), inner, team]))
    rig.provider.script = lambda body: json.dumps(body["messages"])
    assert "thirty days" in (await mesh.run("Refunds?", agent="team")).output
    assert "thirty days" not in (await mesh.run("Refunds?", agent="writer")).output
