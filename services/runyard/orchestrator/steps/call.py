"""A tool call as the log holds it. `tool.py` takes it from one entry to the next."""

from functools import cached_property, partial

from runyard.ext.writes import canonical
from runyard.kit.ids import derived_id
from runyard.orchestrator.engine.fold import Place
from runyard.orchestrator.engine.log import Rider
from runyard.orchestrator.steps import doubts
from runyard.orchestrator.steps.base import Means, RunStep
from runyard.orchestrator.steps.citing import numbered
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import EFFECT_READ, WAIT_KIND_CALLER_TOOL, WAIT_KIND_QUESTION, ToolCall, ToolResult, Write
from runyard.v1.tool_pb2 import NeedMet


class RecordedCall(RunStep):
    def __init__(self, means: Means, place: Place) -> None:
        super().__init__(means, place)
        # As the model or the strategy made it.
        self.call = ToolCall()
        # What the strategy adds to the run's.
        self.vars: dict[str, str] = {}
        self.key = derived_id("call", means.run.row.id, place.key)
        # The arguments as they were first prepared, and as they last stood.
        self.first_arguments = self.arguments = ""
        self.started: pb.ToolStarted | None = None
        self.next_attempt = 0
        # The id of the wait that came after the last attempt, and what it waits for if that is no approval.
        self.wait_id, self.met = "", NeedMet()
        self.cards: list[pb.Approval] = []
        self.outcome: pb.ToolFinished | None = None
        # Its branch has ended, and left it unfinished.
        self.given_up = False
        # The identical calls that were given its result, and not sent.
        self.twins: list[RecordedCall] = []

    @property
    def finished(self) -> bool:
        return self.outcome is not None

    @property
    def must_finish(self) -> bool:
        return self.started is not None and self.started.effect != EFFECT_READ

    @property
    def in_doubt(self) -> bool:
        """Some attempt may have taken effect, so only a success or a person can settle the call."""
        return any(card.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME for card in self.cards)

    @cached_property
    def identity(self) -> str:
        """The same for calls to one tool that would go out alike. Ask once it has an entry."""
        return canonical(self.first_arguments)

    def apply(self, entry: LogEntry) -> None:
        event, totals = entry.event, self.means.totals
        totals.tool_steps.add(self.place.key)
        if entry.HasField("call"):
            self.call = entry.call
        if event.HasField("tool_started"):
            started = self.started = event.tool_started
            self.key, self.arguments, self.next_attempt = started.call_id, started.arguments_json, started.attempt + 1
            self.wait_id, self.met = "", entry.met
        elif event.HasField("tool_finished"):
            self._apply_outcome(event.tool_finished)
            if isinstance(first := self.means.run.fold.steps.get(entry.twin_of), RecordedCall):
                first.twins.append(self)
        elif not event.wait.end:
            self.wait_id, self.met = event.wait.id, entry.met
            self.next_attempt = max(self.next_attempt, entry.next_attempt)
            if event.wait.kind == WAIT_KIND_CALLER_TOOL:
                self.arguments = event.wait.arguments_json
        elif event.wait.end == pb.WAIT_END_ABANDONED:
            self.given_up = not self.must_finish
        elif event.wait.kind == WAIT_KIND_QUESTION:
            totals.user_texts.append(event.wait.answer_json)
        if event.wait.HasField("approval"):
            card = event.wait.approval
            self.cards = [*(each for each in self.cards if each.id != card.id), card]
            self.key, self.arguments = card.idempotency_key, card.edited_arguments_json or card.arguments_json
            totals.has_doubted |= self.in_doubt
        self.first_arguments = self.first_arguments or self.arguments

    def _apply_outcome(self, outcome: pb.ToolFinished) -> None:
        totals, self.outcome = self.means.totals, outcome
        totals.activity(self.place.agent).tool_calls[outcome.tool] += 1
        totals.divergences += outcome.diverged
        totals.citations.add(outcome.sources)
        if outcome.tool == "web_search":
            totals.found_urls.update(source.document for source in outcome.sources)
        if outcome.outcome_unknown:
            totals.unknown_calls.add(self.key)
            totals.has_doubted = True
        elif not outcome.is_error:
            totals.unknown_calls.discard(self.key)
        own = bool(totals.exchange) and not self.place.scope
        if own:
            totals.exchange[-1].results.setdefault(self.call.id, partial(_told, self.call.id, self._remarks, outcome))
        if self._went_out and not outcome.is_error:
            totals.writes[self.place.key] = Write(
                tool=outcome.tool,
                arguments_json=self.arguments or self.call.arguments_json,
                result=outcome.result,
                outcome_unknown=outcome.outcome_unknown,
                tool_call_id=self.call.id if own else "",
            )

    @property
    def _went_out(self) -> bool:
        """Whether it is more than a read, and somebody has or may have acted on it."""
        if self.started:
            return self.must_finish
        return self._handed_out or any(card.decision == pb.DECISION_ALREADY_DONE for card in self.cards)

    @property
    def _handed_out(self) -> bool:
        return any(wait.kind == WAIT_KIND_CALLER_TOOL for wait in self.waits.values())

    @property
    def _remarks(self) -> str:
        """What the model must know of the people who approved the call."""
        remarks = []
        for card in self.cards:
            if card.edited_arguments_json:
                remarks.append(f"A person changed the arguments to {card.edited_arguments_json} and approved that.")
            if card.note and card.decision == pb.DECISION_APPROVE:
                remarks.append(f"The person who approved this call noted: {card.note}")
        return "".join(f"{remark}\n\n" for remark in remarks)

    def doubt(self) -> Rider:
        """Keeps the conversation from making this write again unasked."""
        attempt = self.started.attempt if self.started else 0
        return doubts.raised(self.means.run.row, self.call.tool, self.arguments, self.key, attempt)

    def finish(self, outcome: pb.ToolFinished, twin_of: str = "") -> None:
        rider = None
        if self.in_doubt and outcome.is_error:
            outcome = unknown(outcome.result)
        outcome.tool, outcome.tool_call_id = self.call.tool, self.call.id
        if outcome.outcome_unknown and (self.started or self._handed_out):
            rider = self.doubt()
        elif self.in_doubt and not outcome.outcome_unknown:
            rider = doubts.settled(self.means.run.row, self.call.tool, self.arguments)
        self.record(LogEntry(event=pb.RunEvent(tool_finished=outcome), call=self.call, twin_of=twin_of), rider)

    def entry(self, event: pb.RunEvent) -> LogEntry:
        return LogEntry(event=event, call=self.call)

    def result(self) -> ToolResult:
        outcome, call = self.outcome, self.call
        assert outcome
        result = ToolResult(call_id=call.id, tool=call.tool, result=outcome.result, is_error=outcome.is_error)
        if outcome.sources or self._remarks:
            shown = numbered(outcome, self.means.totals.citations) if outcome.sources else outcome.result
            result.numbered = self._remarks + shown
        return result


def _told(call_id: str, remarks: str, outcome: pb.ToolFinished) -> ToolResult:
    return ToolResult(call_id=call_id, tool=outcome.tool, result=remarks + outcome.result, is_error=outcome.is_error)


def not_run(why: str) -> pb.ToolFinished:
    return pb.ToolFinished(result=why.strip(), is_error=True)


def unknown(detail: str) -> pb.ToolFinished:
    # Not an error, or the model might try again.
    result = f"This call may or may not have taken effect. Do not repeat it. {detail}".strip()
    return pb.ToolFinished(result=result, outcome_unknown=True)
