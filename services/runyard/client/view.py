"""The one reducer of a run's events. It does no I/O, so a stored log and a live stream go through the same code."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from runyard.client import changes
from runyard.client.changes import Change
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, WAIT_KIND_TIMER, ToolCall

ENDED = (pb.RUN_STATE_SUCCEEDED, pb.RUN_STATE_FAILED, pb.RUN_STATE_CANCELLED)

MOVING_ON = ("model_finished", "tool_finished", "context_assembled", "run_waiting", "run_finished")


def for_somebody(waits: Iterable[pb.Wait]) -> list[pb.Wait]:
    """The waits that do not end by themselves."""
    return [wait for wait in waits if wait.kind != WAIT_KIND_TIMER]


@dataclass(slots=True)
class _Message:
    step: str
    pieces: list[str] = field(default_factory=list)
    length: int = 0
    # It came with tool calls, so it was never meant as the output.
    is_preamble: bool = False


class RunView:
    """A run as its events so far describe it. Events may come twice, and live text may have gaps."""

    def __init__(self, run: pb.Run | None = None) -> None:
        # As it was last fetched, or as it finished.
        self.run = run or pb.Run()
        self.sequence = 0
        # The open ones by id, oldest first.
        self.waits: dict[str, pb.Wait] = {}
        # What has started and not finished, by step, oldest first.
        self.open: dict[str, changes.StepStarted | changes.CallStarted | changes.MemberStarted] = {}
        # The provider's trouble that the run sits out, until anything comes of it again.
        self.delay: pb.Delay | None = None
        self._messages: dict[str, _Message] = {}
        self._answer = _Message("")
        self._members: set[str] = set()
        self._asked_for: dict[tuple[str, str], ToolCall] = {}

    @property
    def answer(self) -> str:
        """The root agent's latest message so far. Once the run has succeeded, its output."""
        return "".join(self._answer.pieces)

    def apply(self, event: pb.RunEvent) -> list[Change]:
        if not event.sequence:
            delta, self.delay = event.text_delta, None
            return self._append(event.step, event.agent, delta.text, delta.offset)
        if event.sequence <= self.sequence:
            return []
        self.sequence = event.sequence
        return [*self._complete(event), changes.Logged(event), *self._stored(event), *self._wait(event)]

    def _complete(self, event: pb.RunEvent) -> Iterator[Change]:
        """Brings a step's live text into line with its reply, which lacks what turned out to be thinking."""
        if not event.HasField("model_finished") or (reply := event.model_finished).aside:
            return
        if (message := self._messages.get(event.step)) and not reply.text.startswith("".join(message.pieces)):
            self._messages.pop(event.step).pieces.clear()
            yield changes.TextRestarted(event.step, event.agent, event.agent not in self._members, "reply")
        yield from self._append(event.step, event.agent, reply.text, 0)

    def _append(self, step: str, agent: str, text: str, offset: int) -> list[Change]:
        message = self._messages.get(step)
        length = message.length if message else 0
        # After a gap nothing is added until the step ends and its whole text is known.
        if offset > length or not (fresh := text[length - offset :]):
            return []
        is_answer = agent not in self._members
        if message is None:
            message = self._messages[step] = _Message(step)
            if is_answer:
                self._answer = message
        message.pieces.append(fresh)
        message.length += len(fresh)
        return [changes.TextAppended(step, agent, fresh, length, is_answer)]

    def _stored(self, event: pb.RunEvent) -> Iterator[Change]:
        step, agent = event.step, event.agent
        if (kind := event.WhichOneof("kind")) in MOVING_ON:
            self.delay = None
        match kind:
            case "run_delayed":
                self.delay = event.run_delayed
                yield changes.Delayed(self.delay)
            case "model_started":
                yield from self._start(changes.StepStarted(step, agent))
            case "text_discarded" if message := self._messages.pop(step, None):
                message.pieces.clear()
                yield changes.TextRestarted(step, agent, agent not in self._members, "attempt")
            case "model_finished":
                reply = event.model_finished
                self._asked_for.update({(agent, call.id): call for call in reply.tool_calls})
                if (message := self._messages.pop(step, None)) and agent not in self._members:
                    self._answer, message.is_preamble = message, bool(reply.tool_calls)
                self.open.pop(step, None)
                yield changes.StepFinished(step, agent, reply)
            case "tool_started":
                call = event.tool_started
                yield from self._start(changes.CallStarted(step, agent, call.tool, call.arguments_json, sent=True))
            case "tool_finished":
                outcome = event.tool_finished
                arguments = self._asked_for.pop((agent, outcome.tool_call_id), ToolCall()).arguments_json or "{}"
                if not self.open.pop(step, None):
                    yield changes.CallStarted(step, agent, outcome.tool, arguments, sent=False)
                yield changes.CallFinished(step, agent, outcome)
            case "member_started":
                # A team has no cycle, so a member never has the root agent's name.
                self._members.add(agent)
                yield from self._start(changes.MemberStarted(step, agent, event.member_started.input))
            case "member_finished":
                yield from self._abandon(f"{step}/")
                self.open.pop(step, None)
                yield changes.MemberFinished(step, agent, event.member_finished)
            case "run_waiting" if for_somebody(self.waits.values()):
                yield changes.AtRest(list(self.waits.values()))
            case "run_finished":
                self.run = event.run_finished.run
                self.waits.clear()
                yield from self._abandon("")
                if self.run.state == pb.RUN_STATE_SUCCEEDED:
                    yield from self._conclude(self.run.output)
                yield changes.Finished(self.run)

    def _start(self, start: changes.StepStarted | changes.CallStarted | changes.MemberStarted) -> Iterator[Change]:
        if self.open.setdefault(start.step, start) is start:
            yield start

    def _abandon(self, prefix: str) -> Iterator[Change]:
        """Finishes what the log leaves open, innermost first."""
        for step in [step for step in reversed(self.open) if step.startswith(prefix)]:
            match self.open.pop(step):
                case changes.StepStarted(agent=agent):
                    yield changes.StepFinished(step, agent, None)
                case changes.MemberStarted(agent=agent):
                    yield changes.MemberFinished(step, agent, None)
                case changes.CallStarted(agent=agent, tool=tool):
                    dropped = pb.ToolFinished(tool=tool, result="The call was dropped before it ended.", is_error=True)
                    yield changes.CallFinished(step, agent, dropped)

    def _conclude(self, output: str) -> Iterator[Change]:
        """A team's output, or one that was fitted to a schema, is not what the root agent last said."""
        last, said = self._answer, self.answer
        self._answer = _Message("", [output])
        if said.strip() == output.strip():
            return
        if said and not last.is_preamble:
            yield changes.TextRestarted(last.step, self.run.agent, is_answer=True, cause="output")
        if output:
            yield changes.TextAppended("", self.run.agent, output, 0, is_answer=True)

    def _wait(self, event: pb.RunEvent) -> Iterator[Change]:
        if not (wait := wait_of(event)):
            return
        if wait.end:
            self.waits.pop(wait.id, None)
            yield changes.WaitClosed(wait)
        else:
            self.waits[wait.id] = wait
            yield changes.WaitOpened(wait)


def wait_of(event: pb.RunEvent) -> pb.Wait | None:
    """The wait that an event opens or closes."""
    if event.HasField("wait"):
        return event.wait
    if event.WhichOneof("kind") not in ("approval_requested", "approval_decided"):
        return None
    # A log that release 0.1.0 stored has only the card.
    card = event.approval_decided.approval if event.HasField("approval_decided") else event.approval_requested.approval
    end = pb.WAIT_END_ANSWERED if card.decision else pb.WAIT_END_UNSPECIFIED
    return pb.Wait(id=card.id, kind=WAIT_KIND_APPROVAL, name=card.tool, run_id=card.run_id, approval=card, end=end)
