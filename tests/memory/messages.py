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


async def append(peer, run_id, *messages, conversation="chat", remember=False, **record):
    turn = pb.Turn(run_id=str(run_id), messages=messages, **record)
    await peer.memory.AppendTurn(pb.AppendTurnRequest(conversation_id=conversation, turn=turn, remember=remember))


async def load(peer, window=50, conversation="chat"):
    return await peer.memory.LoadHistory(pb.LoadHistoryRequest(conversation_id=conversation, window=window))
