import pytest

from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import Usage
from tests.memory.messages import answer, append, load, user
from tests.support.mesh import refused


@pytest.fixture
async def mesh(start_mesh, stores):
    return await start_mesh("memory", **stores)


async def pages(send, request):
    found = [await send(request)]
    while found[-1].next_page_token:
        request.page_token = found[-1].next_page_token
        found.append(await send(request))
    return found


async def test_conversations_are_titled_listed_paged_renamed_and_deleted(mesh):
    ann, wide = mesh.peer("ann"), "😀" * 256
    for run, (conversation, text) in enumerate([("a", " Where\nis\0 it? "), (wide, "x" * 99), ("a", "2"), ("a", "3")]):
        await append(ann, run, user(text), answer("ok"), conversation=conversation)
    listed = await pages(ann.memory.ListConversations, pb.ListConversationsRequest(page_size=1))
    assert [(each.id, each.title, each.message_count) for page in listed for each in page.conversations] == [
        ("a", "Where is\ufffd it?", 6),
        (wide, "x" * 79 + "…", 2),
    ]
    read = await pages(ann.memory.GetConversation, pb.GetConversationRequest(id="a", page_size=2))
    assert [[turn.run_id for turn in page.turns] for page in read] == [["0", "2"], ["3"]]
    assert list(read[1].turns[0].messages) == [user("3"), answer("ok")]
    with refused("INVALID_ARGUMENT", "page_token"):
        await ann.memory.GetConversation(pb.GetConversationRequest(id="a", page_token="9" * 30))
    assert not (await ann.memory.GetConversation(pb.GetConversationRequest(id="a", page_token="9" * 15))).turns

    await ann.memory.RenameConversation(pb.RenameConversationRequest(id="a", title="Parcel"))
    await append(ann, 4, user("more"), conversation="a")
    assert (await ann.memory.GetConversation(pb.GetConversationRequest(id="a"))).conversation.title == "Parcel"

    await ann.memory.DeleteConversation(pb.DeleteConversationRequest(id="a"))
    await append(ann, 5, user("afresh"), conversation="a")
    assert list((await load(ann, conversation="a")).messages) == [user("afresh")]


async def test_analytics_add_up_every_run(mesh):
    ann, usage = mesh.peer("ann"), Usage(input_tokens=10, output_tokens=5, cost_usd=0.25)
    for run, agent in enumerate(["writer", "editor", "writer"]):
        activity = pb.AgentActivity(agent=agent, invocations=1, steps=2, tool_calls={"lookup": 3}, usage=usage)
        await append(ann, run, user("q"), answer("a"), usage=usage, duration={"seconds": run}, activity=[activity])
    totals = await ann.memory.GetConversationAnalytics(pb.GetConversationAnalyticsRequest(id="chat"))
    assert (totals.message_count, totals.run_count, totals.average_response_time.ToMilliseconds()) == (6, 3, 1000)
    assert totals.usage == Usage(input_tokens=30, output_tokens=15, cost_usd=0.75)
    assert [(each.agent, each.invocations, each.steps, each.tool_calls["lookup"]) for each in totals.activity] == [
        ("writer", 2, 4, 6),
        ("editor", 1, 2, 3),
    ]


async def test_only_the_owner_or_their_admin_reaches_a_conversation_or_memory(mesh):
    ann = mesh.peer("ann")
    await append(ann, 1, user("private"), answer("yes"), remember=True)
    [memory] = (await ann.memory.ListMemories(pb.ListMemoriesRequest())).memories
    strangers = [mesh.peer("bob"), mesh.peer("bob", "reviewer"), mesh.peer("ann", "admin", "elsewhere")]
    for stranger, named in [(mesh, ""), *((stranger, named) for stranger in strangers for named in ("", "ann"))]:
        for method, request in {
            "GetConversation": pb.GetConversationRequest(id="chat", user=named),
            "GetConversationAnalytics": pb.GetConversationAnalyticsRequest(id="chat", user=named),
            "RenameConversation": pb.RenameConversationRequest(id="chat", title="mine", user=named),
            "DeleteConversation": pb.DeleteConversationRequest(id="chat", user=named),
            "DeleteMemory": pb.DeleteMemoryRequest(id=memory.id, user=named),
        }.items():
            with refused("NOT_FOUND"):
                await getattr(stranger.memory, method)(request)
    for stranger in strangers:
        assert not (await load(stranger)).messages
        assert not (await stranger.memory.ListConversations(pb.ListConversationsRequest())).conversations
        assert not (await stranger.memory.ListMemories(pb.ListMemoriesRequest())).memories
        assert not (await stranger.memory.SearchMemories(pb.SearchMemoriesRequest(query="private"))).memories
    with refused("PERMISSION_DENIED"):
        await append(mesh, 2, user("forged"))
    seen = await mesh.memory.GetConversation(pb.GetConversationRequest(id="chat", user="ann"))
    assert seen.conversation.title == "private"
