"""Steps in which a strategy itself waits, or takes up what the user has sent."""

from runyard.ext.turns import user_says
from runyard.orchestrator.engine import waits
from runyard.orchestrator.steps import replay
from runyard.orchestrator.steps.base import RunStep
from runyard.orchestrator.steps.member import steered
from runyard.orchestrator.steps.totals import Said
from runyard.orchestrator.steps.waits import KINDS
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import WAIT_KIND_QUESTION, Message
from runyard.v1.run_pb2 import WAIT_END_STEERED, RunEvent, SteeringHeard, Wait


class WaitStep(RunStep):
    @property
    def finished(self) -> bool:
        return any(wait.end for wait in self.waits.values())

    def apply(self, entry: LogEntry) -> None:
        if entry.event.wait.kind == WAIT_KIND_QUESTION:
            self.means.totals.user_texts.append(entry.event.wait.answer_json)

    async def closing(self, wait: Wait) -> Wait:
        run = self.means.run
        if self.means.options.hold_writes:
            wait = replay.recorded_closing(self.means, self.place.key, wait.kind) or KINDS[wait.kind].unattended(wait)
            if ending := KINDS[wait.kind].ending(wait):
                await run.fail(ending.error.reason, "the recorded run was rejected at this question")
            return wait
        if not self.waits:
            run.open_wait(self, LogEntry(event=RunEvent(wait=wait)))
        wait = await run.closing_of(self, next(iter(self.waits)))
        if wait.end == WAIT_END_STEERED and self.place.scope:
            raise steered()
        return wait


class SteeringStep(RunStep):
    """It is recorded only if there was something to hear."""

    _heard: tuple[Message, ...] = ()

    @property
    def finished(self) -> bool:
        return bool(self._heard)

    def apply(self, entry: LogEntry) -> None:
        texts = [self.means.run.fold.messages[each].input for each in entry.event.steering_heard.ids]
        self._heard = tuple(map(user_says, texts))
        self.means.totals.user_texts += texts
        self.means.totals.exchange += map(Said, self._heard)

    def take_up(self) -> None:
        run = self.means.run
        # A message must not slip in before steps that were recorded without it, nor after the run's turn is stored.
        if (ids := list(run.fold.unheard)) and not (self._heard or run.replaying or run.row.concluding):
            self.record(RunEvent(steering_heard=SteeringHeard(ids=ids)), lambda sql: waits.mark_taken(sql, ids))

    def heard(self) -> list[Message]:
        replayed = replay.recorded_messages(self.means, self.place.key)
        self.means.totals.user_texts += replayed
        return [*map(user_says, replayed), *self._heard]
