import asyncio

import pytest
from aiohttp import web

from runyard.memory import index
from runyard.v1 import memory_pb2 as pb
from runyard.v1.retrieval_pb2 import ListDocumentsRequest
from tests.memory.messages import answer, append, load, user
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import eventually, refused

SERVICES = "memory", "retrieval", "router"


@pytest.fixture
async def embeddings():
    async with ScriptedEmbeddings() as scripted:
        yield scripted


@pytest.fixture
def settings(embeddings, stores):
    return embeddings.settings(**stores)


async def save(stubs, text, **request):
    return await stubs.memory.SaveMemory(pb.SaveMemoryRequest(text=text, **request))


async def search(stubs, query, **request):
    found = await stubs.memory.SearchMemories(pb.SearchMemoriesRequest(query=query, **request))
    return [memory.text for memory in found.memories]


async def indexed(peer):
    listed = await peer.retrieval.ListDocuments(ListDocumentsRequest(collection=index.COLLECTION))
    return [document.name.removesuffix(index.SUFFIX) for document in listed.documents]


async def test_facts_and_exchanges_are_found_until_they_are_deleted(start_mesh, settings, embeddings):
    mesh = await start_mesh(*SERVICES, **settings)
    ann = mesh.peer("ann")
    await append(ann, 1, user("not to be remembered"), answer("fine"))
    assert (await search(ann, "anything"), embeddings.texts) == ([], [])

    await save(mesh.peer("bob"), "my dog is called Fido")
    dog, again = await asyncio.gather(*(save(ann, "my dog is called Rex", request_id="r") for _ in range(2)))
    assert dog == again
    with refused("ALREADY_EXISTS", "request_id"):
        await save(ann, "something else", request_id="r")
    with refused("INVALID_ARGUMENT", "blank"):
        await save(ann, " \n")
    await append(ann, 2, user("which port does billing use?"), answer("8443"), remember=True)
    await append(ann, 3, user("a run that failed"), remember=True)
    exchange = "User: which port does billing use?\nAssistant: 8443"
    assert await search(ann, "billing port") == [exchange, dog.text]
    assert await search(mesh, "my dog", user="ann", limit=1) == [dog.text]

    await ann.memory.DeleteConversation(pb.DeleteConversationRequest(id="chat"))
    assert await search(ann, "billing port") == [dog.text]
    await ann.memory.DeleteMemory(pb.DeleteMemoryRequest(id=dog.id))
    assert not (await ann.memory.ListMemories(pb.ListMemoriesRequest())).memories
    assert await indexed(ann) == []


async def test_saying_a_thing_again_renews_it(start_mesh, settings):
    mesh = await start_mesh(*SERVICES, **settings)
    ann = mesh.peer("ann")
    first, bobs, again = [await save(stubs, "the fee is 40") for stubs in (ann, mesh.peer("bob"), ann)]
    assert first.id == again.id != bobs.id
    assert again.create_time.ToDatetime() > first.create_time.ToDatetime()
    for turn in (1, 2, 2):
        await append(ann, turn, user("the fee?"), answer("40"), remember=True)
    assert sorted(await search(ann, "the fee")) == ["User: the fee?\nAssistant: 40", "the fee is 40"]


async def test_a_failure_to_embed_loses_nothing(start_mesh, settings, embeddings):
    async def refuse(_):
        return web.json_response({"error": {"message": "not today"}}, status=400)

    ann, embeddings.intercept = (await start_mesh(*SERVICES, **settings)).peer("ann"), refuse
    await append(ann, 1, user("my locker is 41"), answer("noted"), remember=True)
    await save(ann, "odd \0 text")
    assert len((await load(ann)).messages) == 2
    embeddings.intercept = None
    assert await search(ann, "locker") == ["User: my locker is 41\nAssistant: noted", "odd \ufffd text"]


async def test_the_index_catches_up_after_a_restart(start_mesh, settings, monkeypatch):
    monkeypatch.setattr(index, "RETRY_SECONDS", 0)
    whole = await start_mesh(*SERVICES, **settings)
    old = await save(whole, "old fact")
    await whole.stop()
    alone = await start_mesh("memory", **settings)
    new = await save(alone, "new fact")
    await alone.memory.DeleteMemory(pb.DeleteMemoryRequest(id=old.id))
    await alone.stop()
    peer = (await start_mesh(*SERVICES, **settings)).peer()

    async def caught_up():
        return await indexed(peer) == [new.id]

    await eventually(caught_up)
