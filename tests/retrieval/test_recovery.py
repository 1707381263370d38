"""SQL and the index stay in step through crashes, erasure, a lost index and a changed model."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from sqlalchemy import func, select

from runyard.kit.sql import open_database
from runyard.retrieval import revisions, service, tables
from runyard.retrieval.stores import Query
from runyard.retrieval.vectors import Vectors
from runyard.v1 import retrieval_pb2 as pb
from tests.retrieval.calls import found, ingest, listed, reindex, search
from tests.support.embeddings import hashed_vector
from tests.support.mesh import eventually, refused
from tests.support.processes import Server

# More chunks than are embedded at once, or than a search takes as candidates.
LONG = "".join(f"# Part {number}\n\napple pie\n\n" for number in range(140))


@pytest.fixture
def stored(monkeypatch):
    """Counts the chunks in SQL and the vectors in the index, live or not, of the mesh that started last."""
    made = []
    monkeypatch.setattr(service, "Vectors", lambda *parts: made.append((parts[1], Vectors(*parts))) or made[-1][1])

    async def count(*collection_ids):
        database, vectors = made[-1]
        [[chunks]] = await database.fetch(select(func.count()).select_from(tables.chunks))
        [[index]] = await database.fetch(select(tables.vector_indexes.c.name))
        dense, _ = await (await vectors.store()).search(index, Query(collection_ids, hashed_vector("x"), [], 1000))
        return chunks, len(dense)

    return count


def collection_id(user="root", name="docs"):
    return revisions.Place("default", user, name).id


@asynccontextmanager
async def held_in_third_batch(embeddings, stubs, name):
    """An upload of LONG whose first 128 chunks are stored."""
    reached, release = asyncio.Event(), asyncio.Event()

    async def hold(body):
        if "Part 139" in body["input"][-1]:
            reached.set()
            await release.wait()

    embeddings.intercept = hold
    upload = asyncio.ensure_future(ingest(stubs, name, LONG))
    await reached.wait()
    yield upload
    release.set()


async def test_a_kill_in_mid_replacement_keeps_the_old_version(start, stores, embeddings, stored, tmp_path):
    settings = {**stores, "data_dir": str(tmp_path / "data")}
    async with Server(tmp_path, "retrieval", "router", **embeddings.settings(**settings)) as server:
        await ingest(server.stubs, "a.md", "an old apple")
        async with held_in_third_batch(embeddings, server.stubs, "a.md") as upload:
            assert [hit.text for hit in await search(server.stubs, "apple pie")] == ["an old apple"]
            server.kill()
        with refused("UNAVAILABLE"):
            await upload
    mesh = await start(**settings)
    assert [hit.text for hit in await search(mesh, "apple pie")] == ["an old apple"]
    assert await stored(collection_id()) == (129, 129)
    await mesh.stop()
    async with open_database(mesh.settings) as database:
        await database.execute(tables.loose_revisions.update().values(expires_at=1))
    await start(**settings)

    async def swept():
        return await stored(collection_id()) == (1, 1)

    await eventually(swept)


async def test_a_failed_embedding_stores_no_part_of_a_document(start, embeddings):
    async def fail_late(body):
        return web.Response(status=401) if "Part 139" in body["input"][-1] else None

    mesh, embeddings.intercept = await start(), fail_late
    with refused("FAILED_PRECONDITION", "key was rejected"):
        await ingest(mesh, "a.md", LONG)
    assert await found(mesh, "apple", "") == []
    embeddings.intercept = None
    assert (await ingest(mesh, "a.md", LONG)).document.chunks == 140
    assert len(await search(mesh, "apple", limit=200)) == 140


async def test_erasure_removes_vectors_and_stops_an_upload(start, stores, embeddings, stored):
    mesh = await start(**stores)
    ada, bob = mesh.peer("ada"), mesh.peer("bob")
    await ingest(ada, "m.txt", "likes tea", "@memories")
    await ingest(bob, "b.txt", "likes coffee")
    async with held_in_third_batch(embeddings, ada, "a.md") as upload:
        for _ in range(2):
            await mesh.peer(role="admin").retrieval.EraseDocuments(pb.EraseDocumentsRequest(user="ada"))
    with refused("ABORTED", "a.md"):
        await upload
    assert await stored(collection_id("ada"), collection_id("ada", "@memories")) == (1, 0)
    assert await found(ada, "likes", "") == []
    assert await found(bob, "likes") == ["b.txt"]


async def test_a_changed_model_is_refused_until_the_index_is_rebuilt(start, stores, embeddings, stored):
    before = await start(**stores)
    await ingest(before, "tea.txt", "green tea", metadata={"kind": "drink"})
    await ingest(before.peer("eve", tenant="other"), "car.txt", "red car")
    await before.stop()
    embeddings.embed = lambda text: hashed_vector(text)[::-1]
    mesh = await start(model="other", **stores)
    await ingest(mesh, "new.txt", "black coffee")
    with refused("FAILED_PRECONDITION", "'docs'", "runyard reindex"):
        await search(mesh, "tea")
    assert [step.document for step in await reindex(mesh.peer("eve", "admin", "other"))] == ["docs/car.txt"]
    assert [(step.done, step.total) for step in await reindex(mesh)] == [(1, 3), (2, 3), (3, 3)]
    assert await found(mesh, "tea green", min_similarity=0.9, filter={"kind": "drink"}) == ["tea.txt"]
    assert await stored(collection_id()) == (3, 2)


async def test_a_lost_index_is_noticed_and_rebuilt(start):
    before = await start()
    await ingest(before, "tea.txt", "green tea")
    await before.stop()
    shutil.rmtree(before.settings.data_dir / "vectors")
    mesh = await start()
    await ingest(mesh, "new.txt", "black tea")
    with refused("FAILED_PRECONDITION", "runyard reindex"):
        await search(mesh, "tea")
    await reindex(mesh)
    assert await found(mesh, "green tea") == ["tea.txt", "new.txt"]


async def test_a_rebuild_never_brings_back_what_was_deleted_meanwhile(start, embeddings):
    before = await start()
    await ingest(before, "a.txt", "apple")
    await before.stop()
    mesh = await start()

    async def delete(_):
        await mesh.retrieval.DeleteDocument(pb.DeleteDocumentRequest(collection="docs", name="a.txt"))

    embeddings.intercept = delete
    await reindex(mesh)
    assert await listed(mesh) == []


async def test_replicas_that_race_agree(start, cluster, stored):
    replicas = [await start(**cluster), await start(**cluster)]
    await asyncio.gather(*(ingest(replicas[number % 2], "a.txt", f"apple {number}") for number in range(10)))
    [first], [second] = [await search(replica, "apple") for replica in replicas]
    assert first == second
    assert await stored(collection_id()) == (1, 1)
