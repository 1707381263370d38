"""What following a run yields. `step` is the same on a start and its finish, and names nothing else in the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from runyard.v1 import run_pb2 as pb


@dataclass(slots=True)
class Logged:
    """Every stored event, once. Its other changes follow it, but for text that it completes, which comes first."""

    event: pb.RunEvent


@dataclass(slots=True)
class TextAppended:
    """An `offset` of 0 begins a message. `step` is empty for an output that no model said as it stands."""

    step: str
    agent: str
    text: str
    offset: int
    # Said to the caller by the agent that the run started with, and not by a member of its team.
    is_answer: bool


@dataclass(slots=True)
class TextRestarted:
    """The step's text is void: its attempt died, or it was not what the step or the run came to."""

    step: str
    agent: str
    is_answer: bool
    cause: Literal["attempt", "reply", "output"]


@dataclass(slots=True)
class StepStarted:
    """A model call begins. It is given once, however often the call is tried."""

    step: str
    agent: str


@dataclass(slots=True)
class StepFinished:
    step: str
    agent: str
    # None if the call never gave one.
    reply: pb.ModelFinished | None


@dataclass(slots=True)
class CallStarted:
    """A tool call. It is given once before each `CallFinished`, even for a call that was refused or skipped."""

    step: str
    agent: str
    tool: str
    arguments_json: str
    # False if it never reached a tool.
    sent: bool


@dataclass(slots=True)
class CallFinished:
    step: str
    agent: str
    outcome: pb.ToolFinished


@dataclass(slots=True)
class MemberStarted:
    step: str
    agent: str
    input: str


@dataclass(slots=True)
class MemberFinished:
    step: str
    agent: str
    # None if the run ended first.
    outcome: pb.MemberFinished | None


@dataclass(slots=True)
class WaitOpened:
    """In a replay it may have closed since. Answer the waits of `AtRest`."""

    wait: pb.Wait


@dataclass(slots=True)
class WaitClosed:
    wait: pb.Wait


@dataclass(slots=True)
class Delayed:
    """A provider is down or rate limited. It is given for each try that is put off, and needs no answer."""

    delay: pb.Delay


@dataclass(slots=True)
class AtRest:
    """Nothing happens until somebody answers one of these waits, or a timer or deadline passes."""

    waits: Sequence[pb.Wait]
    # If this run is queued: the earlier run of its conversation that the waits belong to.
    behind: str = ""


@dataclass(slots=True)
class Finished:
    run: pb.Run


Change = (
    Logged
    | TextAppended
    | TextRestarted
    | StepStarted
    | StepFinished
    | CallStarted
    | CallFinished
    | MemberStarted
    | MemberFinished
    | WaitOpened
    | WaitClosed
    | Delayed
    | AtRest
    | Finished
)


def as_event(change: Change, run_id: str) -> pb.RunEvent | None:
    """The changes as a stream of events, in which a step's deltas since its last discard add up to its reply."""
    match change:
        case TextAppended(step=step, agent=agent, text=text, offset=offset) if step:
            return pb.RunEvent(run_id=run_id, step=step, agent=agent, text_delta=pb.TextDelta(text=text, offset=offset))
        case TextRestarted(step=step, agent=agent, cause="reply"):
            return pb.RunEvent(run_id=run_id, step=step, agent=agent, text_discarded=pb.TextDiscarded())
        case Logged(event=event):
            return event
    return None
