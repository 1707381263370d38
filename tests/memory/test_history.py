import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.memory import history, turns
from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Attachment, Message, Part, Thinking
from tests.memory.messages import answer, append, calls, load, results, user

MIB = 2**20


@pytest.fixture
async def ann(start_mesh, stores):
    return (await start_mesh("memory", **stores)).peer("ann")


def assert_valid(messages):
    """Opens with the user, and the results that follow each message are exactly those of its calls."""
    assert not messages or messages[0].speaker == SPEAKER_USER
    asked = []
    for message in [*messages, user("next")]:
        assert [part.tool_result.call_id for part in message.parts if part.HasField("tool_result")] == asked
        asked = [part.tool_call.id for part in message.parts if part.HasField("tool_call")]


call_ids = st.lists(st.sampled_from("abc"), unique=True, max_size=3)
any_message = st.one_of(
    st.text(max_size=40).map(answer), call_ids.map(lambda ids: calls(*ids)), call_ids.map(lambda ids: results(*ids))
)


@given(st.lists(any_message, max_size=12), st.integers(0, 300))
def test_any_turn_is_valid_at_any_limit(messages, most_bytes):
    turn = turns.well_formed([user("question"), *messages])
    assert turns.fitted(turn, len(turn), MIB) == turn
    for limit in range(len(turn) + 1):
        kept = turns.fitted(turn, limit, most_bytes)
        assert_valid(kept)
        assert len(kept) <= limit
        assert sum(message.ByteSize() for message in kept) <= most_bytes
        assert not kept or kept[-1] == turn[-1]


async def test_a_window_keeps_calls_with_their_results_at_every_limit(ann):
    first = [user("one"), calls("a", "b"), results("a", "b"), calls("c"), results("c"), answer("1")]
    last = [user("three"), calls("a"), results("a"), answer("3")]
    for number, turn in enumerate([first, [user("unanswered")], last]):
        await append(ann, number, *turn)
    windows = [list((await load(ann, limit)).messages) for limit in range(13)]
    for window in windows:
        assert_valid(window)
    assert [len(window) for window in windows] == [0, 0, 2, 2, 4, 5, 5, 7, 7, 9, 9, 11, 11]
    assert windows[2] == [user("three"), answer("3")]
    assert windows[11] == [*first, user("unanswered"), *last]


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
    heavy = await load(ann)
    assert_valid(heavy.messages)
    assert (heavy.messages[0], heavy.messages[-1]) == (user("huge"), answer("done"))
    assert 3 * MIB < heavy.ByteSize() < history.WINDOW_TEXT_BYTES
    page = await ann.memory.GetConversation(pb.GetConversationRequest(id="chat"))
    assert [turn.run_id for turn in page.turns] == ["1", "2", "3"]
    assert page.next_page_token


async def test_a_backlog_is_summarised_in_pieces_that_fit(ann):
    for number in range(30):
        await append(ann, number, user(f"fact-{number}. " + "word " * 2000), answer("noted"))
        if number < 6:
            assert not (await load(ann, 4)).unsummarised
    pieces = []
    while (loaded := await load(ann, 4)).unsummarised:
        assert len(loaded.unsummarised) <= history.TRANSCRIPT_LENGTH
        pieces.append(loaded.unsummarised)
        for summary, through in [(f"{len(pieces)} pieces", loaded.unsummarised_through), ("stale", 1), ("ahead", 99)]:
            await ann.memory.SaveSummary(
                pb.SaveSummaryRequest(conversation_id="chat", summary=summary, through=through)
            )
    assert loaded.summary == "5 pieces"
    assert ["".join(pieces).count(f"fact-{number}.") for number in range(30)] == [1] * 25 + [0] * 5
    assert await load(ann, 0) == pb.LoadHistoryResponse()
