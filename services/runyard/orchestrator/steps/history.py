"""What a run is shown of its conversation: a summary, and every message that the summary does not stand for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runyard.ext import RunFailed
from runyard.ext.writes import told
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.cuts import SOME_ROOM, Room, cut_conversation, fitting_writes, size_of, transcript
from runyard.orchestrator.steps.summaries import CompactionStep, place_aside, summarise
from runyard.orchestrator.steps.turns import deliver_earlier_turns
from runyard.orchestrator.steps.window import room_for
from runyard.v1.agent_pb2 import Agent
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.memory_pb2 import LoadHistoryRequest, Position, Recap, SaveSummaryRequest
from runyard.v1.message_pb2 import Message, Write
from runyard.v1.router_pb2 import GenerateRequest
from runyard.v1.run_pb2 import ContextCompacted, RunEvent

# The rest of the room is for the run's own input, passages and steps.
HISTORY_SHARE = 0.8


@dataclass
class History:
    messages: Sequence[Message] = ()
    summary: str = ""
    # One with a `tool_call_id` is among the messages. The model must be told of the others.
    writes: Sequence[Write] = ()
    position: Position = field(default_factory=Position)
    notices: list[str] = field(default_factory=list)


async def load_history(means: Means, agent: Agent, head: GenerateRequest) -> History:
    """`head` is the agent's request without messages."""
    row, window, history = means.run.row, agent.context.history_window, History()
    if not (means.spec.request.conversation_id and (window or row.turn > 1)):
        return history
    await deliver_earlier_turns(means.database, means.peers, row)
    more, room = True, SOME_ROOM
    while more:
        request = LoadHistoryRequest(conversation_id=row.conversation_id, window=window, after=history.position)
        loaded = await means.call(means.peers.memory.LoadHistory, request)
        history.messages, history.summary = [*history.messages, *loaded.messages], history.summary or loaded.summary
        history.writes, history.position, more = loaded.writes, loaded.position, loaded.more
        if not (history.messages or history.writes):
            continue
        room = await room_for(means, head) or SOME_ROOM
        if more or len(history.messages) > window or size_of(history.messages) > room.tokens * HISTORY_SHARE:
            try:
                await _compact(means, agent, history, room)
            except RunFailed as failure:
                if more:
                    raise
                history.notices.append(f"Older turns stay, because they could not be summarised: {failure.message}")
    history.writes = fitting_writes(history.writes, room.for_kept)
    return history


async def load_writes(means: Means, head: GenerateRequest) -> History:
    """For an agent that is shown no stored turn, but must not repeat what one did."""
    row, spec = means.run.row, means.spec
    if row.turn == 1:
        return History()
    await deliver_earlier_turns(means.database, means.peers, row)
    window = spec.agents[spec.root].context.history_window
    request = LoadHistoryRequest(conversation_id=row.conversation_id, window=window, writes_only=True)
    writes = (await means.call(means.peers.memory.LoadHistory, request)).writes
    room = await room_for(means, head) if writes else None
    return History(writes=fitting_writes(writes, (room or SOME_ROOM).for_kept))


async def _compact(means: Means, agent: Agent, history: History, room: Room) -> None:
    cut = cut_conversation(history.messages, room, agent.context.history_window)
    key = f"@context/@compact/{history.position.through}"
    lines = [*transcript(history.messages[: cut.covered]), told(w for w in history.writes if not w.tool_call_id)]
    history.summary = await summarise(means, agent, key, history.summary, lines, room)
    history.messages = [*cut.kept.values(), *history.messages[cut.covered :]]
    for write in history.writes:
        write.tool_call_id = ""
    if key not in means.run.fold.steps:
        event = RunEvent(context_compacted=ContextCompacted(messages=cut.covered, summary=history.summary))
        CompactionStep(means, place_aside(key, agent, "compact")).record(LogEntry(event=event))
    recap = Recap(summary=history.summary, messages=history.messages, position=history.position)
    saving = SaveSummaryRequest(conversation_id=means.run.row.conversation_id, recap=recap)
    await means.call(means.peers.memory.SaveSummary, saving)
