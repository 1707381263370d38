"""A call to one of an agent's members."""

from collections.abc import Awaitable, Callable, Iterator

from runyard.ext import MemberFailed, RunFailed
from runyard.ext.loop import NEW_MESSAGE
from runyard.ext.output import text_problems
from runyard.ext.schemas import describe
from runyard.ext.text import clean
from runyard.ext.writes import with_writes
from runyard.kit.errors import InvalidArgument, RunyardError
from runyard.orchestrator.engine.branches import Abandoned
from runyard.orchestrator.steps.base import RunStep
from runyard.orchestrator.steps.texts import shortened
from runyard.v1.agent_pb2 import Agent
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import WAIT_KIND_EVENT, Error
from runyard.v1.run_pb2 import MemberFinished, MemberStarted, RunEvent

ANSWER_BYTES = 8000


def steered() -> RunFailed:
    """A member cannot hear a message, so it makes way for the agent that can."""
    return RunFailed("STEERED", f"it was stopped, because {NEW_MESSAGE}")


def check_input(agent: Agent, text: str, max_depth: int) -> None:
    if agent.input_schema_json and (problems := text_problems(agent.input_schema_json, text, max_depth)):
        fields = {f"input{path[1:]}": problem for path, problem in problems.items()}
        message = f"the input fails {agent.name}'s input_schema: {describe(problems)}"
        raise InvalidArgument("BAD_INPUT", message, fields=fields)


class MemberStep(RunStep):
    _started = False
    _outcome: MemberFinished | None = None

    @property
    def finished(self) -> bool:
        return self._outcome is not None

    def apply(self, entry: LogEntry) -> None:
        if entry.event.HasField("member_started"):
            self._started = True
            self.means.totals.member_steps.add(self.place.key)
            self.means.totals.activity(self.place.agent).invocations += 1
        else:
            self._outcome = entry.event.member_finished

    async def output(self, agent: Agent, input: str, perform: Callable[[], Awaitable[str]]) -> str:
        if not self._started:
            self.record(RunEvent(member_started=MemberStarted(input=input)))
        if self._outcome is None:
            try:
                check_input(agent, input, self.means.limits.json_depth)
                outcome = MemberFinished(output=await perform())
            except Abandoned:
                raise
            except (RunFailed, RunyardError) as failure:
                outcome = MemberFinished(error=Error(reason=failure.reason, message=clean(failure.message)))
            self.record(RunEvent(member_finished=outcome))
        assert self._outcome
        if self._outcome.HasField("error"):
            error, writes = self._outcome.error, self.means.totals.writes_under(self.place.key)
            message = "\n".join([f"{agent.name} failed: {error.message}", *self._answers()])
            raise MemberFailed(error.reason, with_writes(message, writes))
        return self._outcome.output

    def _answers(self) -> Iterator[str]:
        """The answers and events that the member had been given. Nobody will send them a second time."""
        steps = (step for key, step in self.means.run.fold.steps.items() if key.startswith(f"{self.place.key}/"))
        for wait in (wait for step in steps for wait in step.waits.values() if wait.answer_json and not wait.is_error):
            source = f"the event {wait.name!r}" if wait.kind == WAIT_KIND_EVENT else f"an answer to {wait.prompt!r}"
            yield f"It had been given {source}: {shortened(wait.answer_json, ANSWER_BYTES)}"
