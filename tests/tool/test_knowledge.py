from runyard.v1.memory_pb2 import ListMemoriesRequest
from runyard.v1.retrieval_pb2 import IngestDocumentRequest
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import refused
from tests.support.servers import free_port
from tests.tool.calling import call, error, result


async def test_documents_and_memories_are_the_callers_own(start_mesh):
    async with ScriptedEmbeddings() as embeddings:
        mesh = await start_mesh("tool", "retrieval", "memory", "router", **embeddings.settings())
        ann, bob = mesh.peer("ann"), mesh.peer("bob")
        for collection in ("policies", "drafts"):
            header = {"collection": collection, "name": f"{collection}.md"}
            await ann.retrieval.IngestDocument(IngestDocumentRequest(header=header, data=b"Refunds take five days."))
        found = await call(ann, "document_search", {"query": "refunds"}, collections=["policies"])
        assert found.result == "From policies.md:\nRefunds take five days."
        assert [source.document for source in found.sources] == ["policies.md"]
        assert await result(bob, "document_search", {"query": "refunds"}) == "No passage was found."
        assert "policies" in await error(bob, "document_search", {"query": "refunds"}, collections=["policies"])

        for _ in range(2):
            await result(ann, "memory_save", {"text": "Ann drinks green tea."}, call_id="a")
        assert len((await ann.memory.ListMemories(ListMemoriesRequest())).memories) == 1
        assert "Ann drinks green tea." in await result(ann, "memory_search", {"query": "green tea"})
        assert await result(bob, "memory_search", {"query": "green tea"}) == "No memory was found."


async def test_a_run_waits_for_a_peer_that_is_down(start_mesh):
    mesh = await start_mesh("tool", peers={"retrieval": f"127.0.0.1:{free_port()}"})
    with refused("UNAVAILABLE", "PEER_UNAVAILABLE"):
        await call(mesh.peer(), "document_search", {"query": "refunds"})
