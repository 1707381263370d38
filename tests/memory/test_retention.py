import time

import pytest
from sqlalchemy import select

from runyard.kit.payloads import payloads
from runyard.kit.sql import open_database
from runyard.memory import retention
from runyard.memory.tables import conversations, turns
from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import Attachment, Part, Usage, Write
from tests.memory.messages import answer, append, load, save, user
from tests.support.mesh import eventually

DAY = 86400


async def stored(settings, *tables):
    async with open_database(settings) as database:
        return repr([tuple(row) for table in tables for row in await database.fetch(select(table))])


async def add_secret(peer, run, **options):
    image = Part(attachment=Attachment(name="a.png", media_type="image/png", data=b"secret" * 1000))
    said = user(f"secret {run}", image), answer("secret " * 1000)
    await append(peer, run, *said, writes=[Write(result="secret!" * 1000)], usage=Usage(input_tokens=1), **options)


async def test_old_turns_go_with_all_that_was_made_from_them_and_totals_stay(start_mesh, stores, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    mesh = await start_mesh("memory", **stores)
    ann, long_ago = mesh.peer("ann"), {"seconds": int(time.time() - 3 * DAY)}
    for run in range(5):
        await add_secret(ann, run, create_time=long_ago, remember=True, conversation="chat" if run else "finished")
    await append(ann, 5, user("recent"), answer("ok"), usage=Usage(input_tokens=1), remember=True)
    await save(ann, (position := (await load(ann)).position), "a secret", user("secret? " * 1000))
    await ann.memory.SaveMemory(pb.SaveMemoryRequest(text="A fact."))
    await mesh.stop()
    async with open_database(mesh.settings) as database:
        await database.execute(conversations.update().values(oldest_at=long_ago["seconds"]))

    ann = (await start_mesh("memory", retention_days=1, **stores)).peer("ann")

    async def titles():
        listed = await ann.memory.ListConversations(pb.ListConversationsRequest())
        return [each.title for each in listed.conversations] == ["recent"]

    await eventually(titles)
    await save(ann, position, "a secret, from a run that was under way")
    loaded = await load(ann)
    assert (loaded.summary, list(loaded.messages), list(loaded.writes)) == ("", [user("recent"), answer("ok")], [])
    assert len((await ann.memory.GetConversation(pb.GetConversationRequest(id="chat"))).turns) == 1
    memories = (await ann.memory.ListMemories(pb.ListMemoriesRequest())).memories
    assert [memory.text for memory in memories] == ["A fact.", "User: recent\nAssistant: ok"]
    totals = await ann.memory.GetConversationAnalytics(pb.GetConversationAnalyticsRequest(id="chat"))
    assert (totals.run_count, totals.usage.input_tokens) == (5, 5)
    assert "secret" not in await stored(mesh.settings, conversations, turns, payloads)


@pytest.mark.parametrize("how", ["delete", "erase"])
async def test_deleting_and_erasing_reach_payloads(start_mesh, stores, how):
    mesh = await start_mesh("memory", **stores)
    ann = mesh.peer("ann")
    await add_secret(ann, 1, recap=pb.Recap(messages=[user("secret? " * 1000)]))
    assert (await stored(mesh.settings, payloads)).count("b'secret") == 4
    if how == "delete":
        await ann.memory.DeleteConversation(pb.DeleteConversationRequest(id="chat"))
    else:
        await ann.memory.EraseMemory(pb.EraseMemoryRequest(user="ann"))
    assert await stored(mesh.settings, conversations, turns, payloads) == "[]"
