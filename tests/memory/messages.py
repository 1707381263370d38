"""Short ways to write histories."""

from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Message, Part, ToolCall, ToolResult


def user(text, *parts):
    return Message(speaker=SPEAKER_USER, parts=[Part(text=text), *parts])


def answer(text):
    return Message(speaker=SPEAKER_ASSISTANT, parts=[Part(text=text)])


def calls(*ids):
    parts = [Part(tool_call=ToolCall(id=each, tool="lookup", arguments_json="{}")) for each in ids]
    return Message(speaker=SPEAKER_ASSISTANT, parts=parts)


def results(*ids, text="found"):
    parts = [Part(tool_result=ToolResult(call_id=each, tool="lookup", result=text)) for each in ids]
    return Message(speaker=SPEAKER_TOOL, parts=parts)


async def append(peer, run_id, *messages, conversation="chat", remember=False, recap=None, **record):
    turn = pb.Turn(run_id=str(run_id), messages=messages, **record)
    await peer.memory.AppendTurn(
        pb.AppendTurnRequest(conversation_id=conversation, turn=turn, remember=remember, recap=recap)
    )


async def load(peer, window=50, conversation="chat", after=None):
    return await peer.memory.LoadHistory(
        pb.LoadHistoryRequest(conversation_id=conversation, window=window, after=after)
    )


async def save(peer, position, summary, *messages):
    recap = pb.Recap(summary=summary, messages=messages, position=position)
    await peer.memory.SaveSummary(pb.SaveSummaryRequest(conversation_id="chat", recap=recap))


def assert_valid(messages):
    """Opens with the user, and the results that follow each message are exactly those of its calls."""
    assert not messages or messages[0].speaker == SPEAKER_USER
    asked = []
    for message in [*messages, user("next")]:
        assert [part.tool_result.call_id for part in message.parts if part.HasField("tool_result")] == asked
        asked = [part.tool_call.id for part in message.parts if part.HasField("tool_call")]
