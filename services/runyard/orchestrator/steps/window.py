"""What an agent's model is shown of the messages that its strategy passes. The strategy never sees a cut."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from runyard.ext import RunFailed
from runyard.ext.writes import told
from runyard.kit.messages import copy_into
from runyard.kit.tokens import estimate_input
from runyard.orchestrator.steps import rereading
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.cuts import SUMMARY, Cut, Room, cut_task, size_of, transcript
from runyard.orchestrator.steps.summaries import CompactionStep, first_model, place_aside, summarise
from runyard.orchestrator.steps.totals import Recapped
from runyard.v1.agent_pb2 import Agent
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import SPEAKER_TOOL, SPEAKER_USER, Message, Part, Reference
from runyard.v1.router_pb2 import GenerateRequest
from runyard.v1.run_pb2 import ContextCompacted, RunEvent

log = logging.getLogger(__name__)

# With less room than this, no summary would help.
LEAST_ROOM_TOKENS = 256
# A smaller request says more about a chat template than about its text.
LEAST_MEASURED_TOKENS = 2000
MOST_DENSITY = 3
SUMMARY_SOURCE = "what is no longer shown of the conversation and of your work"
SOME_LEFT_OUT = "\n{} earlier calls are in the summary alone."


@dataclass(frozen=True)
class _Compaction:
    covered: list[Message]
    entry: LogEntry


def summary_note(summary: str) -> Reference:
    return Reference(label=SUMMARY, source=SUMMARY_SOURCE, text=summary)


def with_notes(message: Message, notes: Sequence[Reference]) -> Message:
    return Message(speaker=message.speaker, parts=[*(Part(reference=note) for note in notes), *message.parts])


def _summary_in(messages: Sequence[Message]) -> str:
    parts = (part for message in messages if message.speaker == SPEAKER_USER for part in message.parts)
    return "\n\n".join(part.reference.text for part in parts if part.reference.label == SUMMARY)


async def room_for(means: Means, head: GenerateRequest, density: float = 1) -> Room | None:
    """What the first model leaves for messages, beside a request that has none."""
    if not (model := await first_model(means, head.models)):
        return None
    reserve = min(head.settings.max_output_tokens, model.context_window // 4) or model.output_reserve
    tokens = int((model.context_window - reserve) / density) - estimate_input(head)
    return Room(int(model.context_window / density), tokens) if tokens >= LEAST_ROOM_TOKENS else None


class Window:
    def __init__(self, means: Means, agent: Agent, holds_conversation: bool) -> None:
        self._means, self._agent, self._holds_conversation = means, agent, holds_conversation
        self._context: list[Message] = []
        self._history_length, self._assembled = 0, LogEntry()
        self._compactions: list[_Compaction] = []
        # The provider's count of tokens for each estimated one. Figures and code take more than prose.
        self._density = 1.0

    def open_with(self, context: Sequence[Message], history_length: int, assembled: LogEntry) -> None:
        """Takes the messages that the agent starts from, of which the first `history_length` are earlier turns."""
        self._context, self._history_length, self._assembled = list(context), history_length, assembled

    @property
    def left(self) -> list[Message]:
        """All that has been summarised in this run, oldest first."""
        lists = (messages for each in self._compactions for messages in (each.covered, each.entry.messages))
        return list({id(message): message for messages in lists for message in messages}.values())

    def resume(self, key: str, messages: Sequence[Message]) -> bool:
        """Takes up the compaction that the log holds for this model step, if there is one."""
        step = self._means.run.fold.steps.get(f"{key}/@compact")
        if not isinstance(step, CompactionStep) or not step.entry:
            return False
        compaction = _Compaction(list(messages[: step.entry.event.context_compacted.messages]), step.entry)
        self._compactions.append(compaction)
        # A summary that covers the whole conversation so far is stored with the run's turn, for the next run to use.
        if self._holds_conversation and self._context and compaction.covered[: len(self._context)] == self._context:
            totals, covered = self._means.totals, set(map(id, compaction.covered))
            count = len(list(takewhile(lambda said: id(said.message) in covered, totals.exchange)))
            totals.recapped = Recapped(step.entry, self._assembled.position, count)
        return True

    def measure(self, request: GenerateRequest, input_tokens: int) -> None:
        """Learns from the provider's count how far the estimate falls short, so that the next cut comes in time."""
        if input_tokens >= LEAST_MEASURED_TOKENS and (estimate := estimate_input(request)) >= LEAST_MEASURED_TOKENS:
            self._density = min(max(self._density, input_tokens / estimate), MOST_DENSITY)

    async def request(self, key: str, head: GenerateRequest, messages: Sequence[Message]) -> GenerateRequest:
        """`head` with the messages, which are first compacted if they no longer fit."""
        resumed = self.resume(key, messages)
        request, fresh = self._shown(head, messages)
        room = None if resumed else await room_for(self._means, head, self._density)
        if not room or size_of(request.messages) <= room.full:
            return request
        writes = [*self._assembled.writes, *self._means.totals.writes.values()]
        cut = cut_task(request.messages, room, request.history_length, writes)
        # A cut that covers nothing beyond the last one would only summarise a summary.
        if cut.covered <= len(request.messages) - fresh:
            return request
        leaving, key_of_cut = request.messages[: cut.covered], f"{key}/@compact"
        try:
            summary = await summarise(
                self._means, self._agent, key_of_cut, _summary_in(leaving), transcript(leaving), room, self._density
            )
        except RunFailed as failure:
            log.warning("a request could not be compacted: %s", failure.message, extra={"run": self._means.run.row.id})
            return request
        compacted = ContextCompacted(messages=len(messages) - len(request.messages) + cut.covered, summary=summary)
        entry = _entry(compacted, cut, request.history_length, len(writes))
        CompactionStep(self._means, place_aside(key_of_cut, self._agent, "compact")).record(entry)
        self.resume(key, messages)
        return self._shown(head, messages)[0]

    def _shown(self, head: GenerateRequest, messages: Sequence[Message]) -> tuple[GenerateRequest, int]:
        """The request, and how many of its last messages no summary stands for."""
        request, messages = GenerateRequest(), list(messages)
        request.CopyFrom(head)
        matching = (each for each in reversed(self._compactions) if messages[: len(each.covered)] == each.covered)
        if compaction := next(matching, None):
            copy_into(request.messages, compaction.entry.messages)
            request.history_length, messages = compaction.entry.history_length, messages[len(compaction.covered) :]
        elif self._context and messages and messages[0] is self._context[0]:
            request.history_length = min(self._history_length, len(messages) - 1)
        copy_into(request.messages, messages)
        for message in request.messages:
            for part in message.parts if message.speaker == SPEAKER_TOOL else ():
                if shown := part.tool_result.numbered:
                    part.tool_result.result, part.tool_result.numbered = shown, ""
        names = {tool.name for tool in request.tools}
        if names and rereading.TOOL.name not in names and (compaction or _summary_in(request.messages[:1])):
            request.tools.append(rereading.TOOL)
        return request, len(messages)


def _entry(compacted: ContextCompacted, cut: Cut, history_length: int, writes: int) -> LogEntry:
    """The log's entry for a cut. Its messages stand in place of those covered.

    The summary and the list of writes go at the front of the last of the user's messages that is kept.
    """
    notes = [summary_note(compacted.summary)]
    if writes:
        left_out = SOME_LEFT_OUT.format(writes - len(cut.writes)) if len(cut.writes) < writes else ""
        notes.append(Reference(label="writes", text=(told(cut.writes) + left_out).strip()))
    kept = dict(cut.kept)
    asked = [position for position, message in kept.items() if message.speaker == SPEAKER_USER]
    # The messages of a shortened last step follow its call, so they are too late for the notes.
    calling = (at for at, message in kept.items() if any(part.HasField("tool_call") for part in message.parts))
    first_call = next(calling, cut.covered)
    noted = max((position for position in asked if position < first_call), default=-1)
    kept[noted] = with_notes(kept.get(noted) or Message(speaker=SPEAKER_USER), notes)
    earlier = history_length and sum(at < history_length for at in kept) + max(0, history_length - cut.covered)
    messages = [kept[position] for position in sorted(kept)]
    return LogEntry(event=RunEvent(context_compacted=compacted), messages=messages, history_length=earlier)
