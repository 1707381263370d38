import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.memory import history, turns
from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, Attachment, Message, Part, Thinking, Write
from tests.memory.messages import answer, append, assert_valid, calls, load, results, save, user

MIB = 2**20


@pytest.fixture
async def ann(start_mesh, stores):
    return (await start_mesh("memory", **stores)).peer("ann")


call_ids = st.lists(st.sampled_from("abc"), unique=True, max_size=3)
any_message = st.one_of(
    st.text(max_size=40).map(answer), call_ids.map(lambda ids: calls(*ids)), call_ids.map(lambda ids: results(*ids))
)


@given(st.lists(any_message, max_size=12))
def test_any_turn_is_made_valid(messages):
    assert_valid(list(turns.well_formed([user("question"), *messages])))


async def test_open_calls_are_closed_and_empty_messages_dropped(ann):
    thinking = Message(speaker=SPEAKER_ASSISTANT, parts=[Part(thinking=Thinking(payload_json="{}"))])
    await append(ann, 1, user("go"), results("stray"), calls("a", "b"), results("b"), calls("c"), thinking, answer(" "))
    messages = (await load(ann)).messages
    assert_valid(messages)
    outcomes = [(part.tool_result.result, part.tool_result.is_error) for i in (2, 4) for part in messages[i].parts]
    assert outcomes == [(turns.NO_RESULT, True), ("found", False), (turns.NO_RESULT, True)]
    assert len(messages) == 5


async def test_a_run_is_appended_once_however_often_it_is_sent(ann):
    await asyncio.gather(*(append(ann, run % 3, user(f"q\0{run % 3}"), answer("a")) for run in range(12)))
    found = await ann.memory.GetConversation(pb.GetConversationRequest(id="chat"))
    assert sorted(turn.run_id for turn in found.turns) == ["0", "1", "2"]
    assert found.conversation.message_count == len((await load(ann)).messages) == 6


async def test_a_history_has_a_bounded_weight(ann):
    def image(name, size):
        return Part(attachment=Attachment(name=name, media_type="image/png", data=bytes(size)))

    await append(ann, 1, user("old", image("old.png", 10)), answer("seen"))
    await append(ann, 2, user("new", image("new.png", 20 * MIB)), answer("seen"))
    await append(ann, 3, user("refused", image("corrupt.png", 10)))
    old, new, refused = (message.parts[1] for message in (await load(ann)).messages[::2])
    assert len(new.attachment.data) == 20 * MIB
    assert "old.png" in old.text
    assert "corrupt.png" in refused.text

    await append(ann, 4, user("huge"), *[calls("a"), results("a", text="x" * MIB)] * 6, answer("done"))
    first = await load(ann)
    rest = await load(ann, after=first.position)
    assert (len(first.messages), first.more, len(rest.messages), rest.more) == (5, True, 14, False)
    page = await ann.memory.GetConversation(pb.GetConversationRequest(id="chat"))
    assert [turn.run_id for turn in page.turns] == ["1", "2", "3"]
    assert page.next_page_token


async def test_a_recap_stands_for_its_turns_unless_it_is_stale(ann):
    await append(ann, 1, user("one"), answer("1"))
    stale = (await load(ann)).position
    await append(ann, 2, user("two"), answer("2" * 5000))
    position = (await load(ann)).position
    await save(ann, position, "the gist", user("two"), answer("2" * 5000))
    await save(ann, stale, "stale")
    await append(ann, 3, user("three"), recap=pb.Recap(summary="it missed the second turn", position=stale))
    loaded = await load(ann)
    assert (loaded.summary, list(loaded.messages)) == ("the gist", [user("two"), answer("2" * 5000), user("three")])

    recap = pb.Recap(summary="found [1]", messages=[user("four"), calls("a")], position=loaded.position)
    await append(ann, 4, user("four"), calls("a"), sources=["a.md"], recap=recap)
    loaded = await load(ann)
    assert_valid(loaded.messages)
    assert (loaded.summary, len(loaded.messages)) == ("found (a.md)", 3)
    assert await load(ann, 0) == pb.LoadHistoryResponse()

    await ann.memory.DeleteConversation(pb.DeleteConversationRequest(id="chat"))
    await append(ann, 5, user("afresh"), answer("ok"))
    await save(ann, stale, "what was deleted")
    assert not (await load(ann)).summary


async def test_writes_outlast_their_messages_and_unknown_outcomes_outlast_all(ann, monkeypatch):
    monkeypatch.setattr(history, "TURNS_OF_WRITES", 2)
    for run in range(4):
        write = Write(tool=f"pay{run}", result="r" * 5000, outcome_unknown=run == 0, tool_call_id="a")
        await append(ann, run, user("pay"), calls("a"), results("a"), writes=[write])
        if run == 2:
            await save(ann, (await load(ann)).position, "paid")
    told = [(write.tool, write.tool_call_id, len(write.result)) for write in (await load(ann)).writes]
    assert told == [("pay0", "", 5000), ("pay2", "", 5000), ("pay3", "a", 5000)]
    assert [write.tool for write in (await load(ann, 0)).writes] == ["pay0"]
    stored = await ann.memory.GetConversation(pb.GetConversationRequest(id="chat"))
    assert [turn.writes[0].tool for turn in stored.turns] == ["pay0", "pay1", "pay2", "pay3"]
