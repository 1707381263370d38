import asyncio

import asyncpg
import pytest

from runyard.kit import auth
from runyard.orchestrator.admin import erasure
from runyard.v1 import admin_pb2 as pb
from runyard.v1 import memory_pb2, retrieval_pb2
from tests.support import runs
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call

ANNS, BOBS = "quokkaberry", "wombatfruit"


@pytest.fixture
async def settings(provider, stores, monkeypatch):
    for module in (auth, erasure):
        monkeypatch.setattr(module, "CACHE_SECONDS", 0)
    async with ScriptedEmbeddings() as embeddings:
        yield embeddings.settings(**provider.settings, **stores)


async def leave_traces(stubs, provider, word):
    """Puts a word in every service: a document, a task, memories, a conversation and a run that waits."""
    header = retrieval_pb2.DocumentHeader(collection="notes", name="note.txt")
    await stubs.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(header=header, data=word.encode()))
    provider.by_turn(Turn(calls=[("memory_save", {"text": word}), ("task_create", {"title": word})]), word)
    run = await runs.create(stubs, word, options={"context": {"use_memory": True, "collections": ["notes"]}})
    await runs.decide(stubs, *await runs.pending(stubs, run))
    assert (await runs.finished(stubs, run)).output == word
    provider.by_turn(call("task_create", title=word))
    await runs.pending(stubs, await runs.create(stubs, word))


async def stored(mesh):
    """Every byte in the data folder, or every row in PostgreSQL."""
    if not mesh.settings.database_url:
        files = (path for path in mesh.settings.data_dir.rglob("*") if path.is_file())
        return {
            word for path in files for data in [path.read_bytes()] for word in (ANNS, BOBS) if word.encode() in data
        }
    connection = await asyncpg.connect(mesh.settings.database_url.get_secret_value())
    tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    rows = ""
    for (name,) in tables:
        rows += "".join(row for (row,) in await connection.fetch(f'SELECT t::text FROM "{name}" t'))
    await connection.close()
    return {word for word in (ANNS, BOBS) if word in rows or word.encode().hex() in rows}


async def test_nothing_that_the_user_wrote_is_left(start_mesh, settings, provider):
    mesh = await start_mesh(**settings)
    ann, bob = await mesh.user("ann"), await mesh.user("bob")
    await leave_traces(ann, provider, ANNS)
    await leave_traces(bob, provider, BOBS)
    provider.by_turn(Turn(ANNS, hold=asyncio.Event()))
    await runs.until(runs.watch(ann, await runs.create(ann, ANNS)), "text_delta")
    elsewhere = await mesh.user("boss", "admin", "acme")
    assert (await elsewhere.admin.EraseUser(pb.EraseUserRequest(user="ann"))).finished
    assert await stored(mesh) == {ANNS, BOBS}

    assert (await mesh.admin.EraseUser(pb.EraseUserRequest(user="ann"))).finished
    assert await stored(mesh) == {BOBS}
    with refused("UNAUTHENTICATED"):
        await ann.admin.WhoAmI(pb.WhoAmIRequest())
    assert len((await bob.memory.SearchMemories(memory_pb2.SearchMemoriesRequest(query=BOBS))).memories) == 2
    await mesh.stop()
    assert await stored(mesh) == {BOBS}


async def test_every_kind_of_open_wait_goes_with_its_user(start_mesh, settings, provider):
    async with ToolEndpoint() as endpoint, ToolEndpoint() as receiver:
        endpoint.script, receiver.script = [Reply(ANNS, status=503)], [Reply(status=503)] * 50
        tools = [endpoint.tool(approval="none"), endpoint.tool("locked", approval="none", credential="shop")]
        more = {"credentials": {"shop": {"kind": "caller"}}, "webhooks": [{"url": receiver.url, "secret": "a secret"}]}
        mesh = await start_mesh(**settings, **more, tools={"http": tools})
        await runs.apply(mesh, name="patient", tools=["refund", "locked", "ask_user", "sleep", "wait_for_event"])
        ann, long = await mesh.user("ann"), f"{ANNS} " * 1000
        calls = [(tool, {"text": long}) for tool in ("refund", "locked", "locate")]
        calls += [("ask_user", {"question": long}), ("sleep", {"seconds": 999}), ("wait_for_event", {"name": ANNS})]
        provider.script = [Turn(calls=calls)]
        asked = {"agent": "patient", "conversation_id": "c"}
        run = await runs.create(ann, long, caller_tools=[{"name": "locate"}], labels={"about": ANNS}, **asked)
        waits = await runs.open_waits(ann, run, 6)
        await runs.send_event(ann, run, "unawaited", long)
        await runs.steer(ann, await runs.create(ann, long, **asked), long)
        assert (await mesh.admin.EraseUser(pb.EraseUserRequest(user="ann"))).finished
        assert await stored(mesh) == set()
        with refused("NOT_FOUND"):
            await runs.answer(mesh, next(wait for wait in waits if wait.name == "ask_user"), "late")
        assert (len(endpoint.received), len(provider.requests)) == (1, 1)


async def test_an_erasure_outlasts_an_outage_and_a_restart(start_mesh, settings):
    whole = await start_mesh(**settings)
    await whole.acting_for("ann").memory.SaveMemory(memory_pb2.SaveMemoryRequest(text=ANNS))
    await whole.stop()
    without_retrieval = await start_mesh("orchestrator", "tool", "memory", **settings)
    assert not (await without_retrieval.admin.EraseUser(pb.EraseUserRequest(user="ann"))).finished
    assert await stored(without_retrieval) == {ANNS}
    await without_retrieval.stop()

    mesh = await start_mesh(**settings)

    async def finished():
        return (await mesh.admin.ListAuditEvents(pb.ListAuditEventsRequest(action="user.erased"))).events

    assert [(event.actor, event.target) for event in await eventually(finished)] == [("root", "ann")]
    assert await stored(mesh) == set()
