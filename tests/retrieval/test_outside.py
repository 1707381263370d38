"""Ragie, a Qdrant server, and sources from extensions."""

import pytest
from aiohttp import web
from qdrant_client import AsyncQdrantClient, models

from runyard.ext import Extension, Source, SourceDocument
from runyard.kit.errors import StartupError
from runyard.kit.sql.postgres import Postgres
from runyard.kit.sql.restores import record_restore
from runyard.retrieval import service
from runyard.retrieval.ragie import partition_of
from runyard.retrieval.stores.qdrant import QdrantStore
from runyard.v1 import retrieval_pb2 as pb
from tests.retrieval.calls import found, ingest, listed, search
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import eventually, refused

CHUNK = {"text": "From afar", "score": 0.5, "document_name": "far.pdf", "metadata": {"start_page": 3}}


def answering(server, *body, **response):
    async def answer(_):
        return web.json_response(*body, **response)

    server.intercept = answer


@pytest.fixture
async def ragie():
    async with ScriptedEmbeddings() as server:
        answering(server, {"scored_chunks": [CHUNK]})
        yield server


@pytest.fixture
async def served(start, ragie):
    return await start(ragie={"api_key": "k", "base_url": ragie.url, "collections": {"docs": {"shelf": "a"}}})


async def test_a_qdrant_that_is_too_old_stops_the_start_and_one_that_is_down_does_not(start):
    async with ScriptedEmbeddings() as qdrant:
        answering(qdrant, {}, status=503)
        mesh = await start(qdrant_url=qdrant.url)
        answering(qdrant, {"title": "qdrant", "version": "1.9.7"})
        with refused("FAILED_PRECONDITION", "QDRANT_TOO_OLD"):
            await ingest(mesh, "a.txt", "text")
        await mesh.stop()
        with pytest.raises(StartupError, match=r"Qdrant 1\.9\.7; 1\.19 or later"):
            await start(qdrant_url=qdrant.url)
        answering(qdrant, {"title": "qdrant", "version": "1.19.0"})
        await start(qdrant_url=qdrant.url)


@pytest.mark.filterwarnings("ignore:Payload indexes have no effect", "ignore:Local mode performs exact")
async def test_documents_that_a_restore_brings_back_get_their_vectors_again(start, postgres, monkeypatch):
    qdrant, url = AsyncQdrantClient(":memory:"), postgres.new_database()
    monkeypatch.setattr(QdrantStore, "at", lambda *_: QdrantStore(qdrant))
    monkeypatch.setattr(service, "HOUSEKEEPING_SECONDS", 0.1)
    mesh = await start(database_url=url, qdrant_url="http://127.0.0.1")
    await ingest(mesh, "tea.txt", "green tea")
    [index] = (await qdrant.get_collections()).collections
    await qdrant.delete(index.name, models.Filter())
    assert await found(mesh, "tea") == []
    database = Postgres(url, 1)
    await database.transact(lambda connection: record_restore(connection, lambda _: None))
    await database.close()
    assert await eventually(lambda: found(mesh, "tea")) == ["tea.txt"]


async def test_ragie_serves_a_collection_from_the_tenants_partition(served, ragie):
    [hit] = await search(served.peer("ada", tenant="acme"), "afar", filter={"shelf": "b"})
    assert (hit.collection, hit.document, hit.text, hit.page) == ("docs", "far.pdf", "From afar", 3)
    [(request, body)] = ragie.received
    assert (request.path, request.headers["Authorization"]) == ("/retrievals", "Bearer k")
    narrowed = {"$and": [{"shelf": {"$eq": "a"}}, {"shelf": {"$eq": "b"}}]}
    assert body == {"query": "afar", "top_k": 5, "partition": "acme", "filter": narrowed}
    await ingest(served, "near.txt", "afar", "notes")
    assert await found(served, "afar", "") == ["far.pdf", "near.txt"]


def test_no_two_tenants_share_a_partition():
    tenants = ["acme", "Acme", "acme ", "acme\n", partition_of("Acme")]
    assert len({partition_of(tenant) for tenant in tenants}) == len(tenants)


async def test_the_local_index_stands_in_for_ragie_and_says_so(served, ragie):
    async def fallback(**more):
        reply = await served.retrieval.Search(pb.SearchRequest(collection="docs", query="afar", **more))
        assert [hit.document for hit in reply.hits] == ["near.txt"]
        return reply.notices[0]

    answering(ragie, {}, status=500)
    with refused("UNAVAILABLE", "Ragie", "no local copy"):
        await search(served, "afar")
    assert "left out" in (await served.retrieval.Search(pb.SearchRequest(query="afar"))).notices[0]
    await ingest(served, "near.txt", "afar")
    assert "answered 500" in await fallback()
    answering(ragie, {"scored_chunks": [{"text": 1}]})
    assert "cannot be read" in await fallback()
    assert "redact_pii" in await fallback(redact_pii=True)
    assert len(ragie.received) == 4


async def test_a_source_fills_a_collection_and_prunes_only_its_own(start):
    pages = {"a.md": "# A\nalpha", "b.txt": b"beta", "c.png": b"", "": "nameless"}

    async def wiki(tenant):
        for name, content in pages.items():
            if content is None:
                raise ConnectionError("password=hunter2")
            yield SourceDocument(name, content, {"tenant": tenant})

    async def sync(stubs):
        request = pb.SyncSourceRequest(source="wiki", collection="docs", prune=True)
        return [(step.document, step.error.reason) async for step in stubs.retrieval.SyncSource(request)]

    mesh = await start(extensions=[Extension("test", sources=[Source("wiki", wiki)])])
    await ingest(mesh, "uploaded.txt", "by hand")
    assert await sync(mesh) == [("a.md", ""), ("b.txt", ""), ("c.png", "UNSUPPORTED_FORMAT"), ("", "BAD_REQUEST")]
    assert (await search(mesh, "beta"))[0].metadata == {"source": "wiki", "tenant": "default"}
    pages["a.md"] = None
    with refused("FAILED_PRECONDITION", "'wiki'", "ConnectionError") as caught:
        await sync(mesh)
    assert "hunter2" not in caught.value.details()
    assert await listed(mesh) == ["a.md", "b.txt", "uploaded.txt"]
    del pages["a.md"]
    await sync(mesh)
    assert await listed(mesh) == ["b.txt", "uploaded.txt"]
    with refused("NOT_FOUND", "'wiki'"):
        await sync(mesh.peer("eve", "admin", "other"))
