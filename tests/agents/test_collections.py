"""An agent's collections are the ones that its author meant."""

import pytest

from runyard.v1 import agents_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.retrieval_pb2 import DeleteCollectionRequest, ShareCollectionRequest
from tests.retrieval.calls import ingest
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import refused

DESK = Agent(name="desk", context={"collections": ["policies"]})


@pytest.fixture
async def mesh(start_mesh):
    async with ScriptedEmbeddings() as embeddings:
        mesh = await start_mesh(**embeddings.settings())
        await ingest(mesh, "true.txt", "Refunds take thirty days.", "policies")
        yield mesh


async def share(mesh, shared=True):
    return await mesh.retrieval.ShareCollection(ShareCollectionRequest(collection="policies", shared=shared))


async def test_publishing_and_deleting_tell_of_collections_that_runs_would_miss(mesh):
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

    ann = await mesh.user("ann")
    await ingest(ann, "twin.txt", "Refunds take a year.", "policies")
    assert not (await ann.retrieval.DeleteCollection(DeleteCollectionRequest(collection="policies"))).notices
    with refused("FAILED_PRECONDITION", "COLLECTION_IN_USE", "'desk'"):
        await mesh.retrieval.DeleteCollection(DeleteCollectionRequest(collection="policies"))
    assert "'desk'" in (await share(mesh, False)).notices[0]
    deleted = await mesh.retrieval.DeleteCollection(DeleteCollectionRequest(collection="policies", force=True))
    assert "'desk'" in deleted.notices[0]
    with refused("INVALID_ARGUMENT", "no collection 'policies'"):
        await mesh.agents.RollBackAgent(pb.RollBackAgentRequest(name="desk", version=1))
