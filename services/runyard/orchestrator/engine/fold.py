"""What a run's log adds up to. Each entry is applied once, whether it is read at a resume or appended just now."""

import time
from dataclasses import dataclass

from runyard.kit.messages import seconds_of
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.run_pb2 import Delay, RunEnding, RunSteered, Wait

# A delayed run that is claimed later than this after its time has been kept in the queue, which is not its own time.
LATE_SECONDS = 3


@dataclass(frozen=True, slots=True)
class Place:
    """Where a step stands in its run."""

    key: str
    # The key prefix of the agent whose strategy took the step. Empty for the agent that the run started with.
    scope: str
    agent: str
    # The kind of step, and then whatever must be the same at each resume: "model", "tool refund".
    asked: str

    @classmethod
    def of(cls, entry: LogEntry) -> "Place":
        return cls(entry.event.step, entry.scope, entry.event.agent, entry.asked)


class Step:
    """What the log holds under one key. Each kind of step is a subclass."""

    def __init__(self, place: Place) -> None:
        self.place = place
        # Of its latest entry.
        self.sequence = 0
        # By id, oldest first, each as it now stands.
        self.waits: dict[str, Wait] = {}

    @property
    def finished(self) -> bool:
        """Its result is recorded, so it will never work again."""
        raise NotImplementedError

    @property
    def must_finish(self) -> bool:
        """It may have changed something, so the failure of a branch beside it closes its wait but does not end it."""
        return False

    def apply(self, entry: LogEntry) -> None:
        """Takes in one of its own entries."""

    def taken_over(self) -> None:
        """The run has a new owner, and the last one left this step unfinished."""

    async def close(self) -> None:
        """The run is ending with this step unfinished. Its waits are already closed."""


class Fold:
    def __init__(self) -> None:
        # Those with an entry, by key.
        self.steps: dict[str, Step] = {}
        self.open_waits: dict[str, Step] = {}
        self.messages: dict[str, RunSteered] = {}
        # The ids of the messages that no model has been given.
        self.unheard: list[str] = []
        self.ending: RunEnding | None = None
        # What the last entry says.
        self.parked = self.delayed = False
        # The last one, until a step or a wait moves on.
        self.delay: Delay | None = None
        self.takeovers = 0
        # Owners that have died since a step or a wait last moved on.
        self.fruitless_takeovers = 0
        # Up to the last entry: time with an owner or in a delay, and with a working database.
        self.active_seconds = 0.0
        self.last_time = 0.0

    def unfinished_steps(self) -> list[Step]:
        return [step for step in self.steps.values() if not step.finished]

    def delay_lasts(self) -> bool:
        return self.delay is not None and time.time() < seconds_of(self.delay.retry_time) + LATE_SECONDS

    def keep_time(self, entry: LogEntry) -> None:
        event, moment = entry.event, seconds_of(entry.event.time)
        if event.HasField("run_resumed"):
            self.takeovers += event.run_resumed.takeover
            self.fruitless_takeovers += event.run_resumed.takeover and not event.run_resumed.handed_over
            if self.delayed and self.delay:
                self.active_seconds += max(0.0, min(moment, seconds_of(self.delay.retry_time)) - self.last_time)
        elif self.last_time:
            self.active_seconds += max(0.0, moment - self.last_time) - entry.stalled_seconds
        self.last_time, self.parked = moment, event.HasField("run_waiting")
        self.delayed = event.HasField("run_delayed")
        if self.delayed:
            self.delay, self.fruitless_takeovers = event.run_delayed, 0

    def apply(self, entry: LogEntry, step: Step | None) -> None:
        event = entry.event
        self.keep_time(entry)
        if event.HasField("run_ending"):
            self.ending = event.run_ending
        elif event.HasField("run_steered"):
            self.messages[event.run_steered.id] = event.run_steered
            self.unheard.append(event.run_steered.id)
        elif event.HasField("steering_heard"):
            self.unheard = [each for each in self.unheard if each not in event.steering_heard.ids]
        if step:
            self._apply_to(step, entry)

    def _apply_to(self, step: Step, entry: LogEntry) -> None:
        self.steps[step.place.key], step.sequence = step, entry.event.sequence
        if moves_wait := entry.event.HasField("wait"):
            wait = step.waits[entry.event.wait.id] = entry.event.wait
            if wait.end:
                del self.open_waits[wait.id]
            else:
                self.open_waits[wait.id] = step
        step.apply(entry)
        if moves_wait or step.finished:
            self.delay, self.fruitless_takeovers = None, 0
