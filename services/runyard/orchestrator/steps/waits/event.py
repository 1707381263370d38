"""A wait for something to happen outside, which `SendEvent` reports."""

from typing import Any

from runyard.ext.text import dump_json
from runyard.kit.settings.core import Limits
from runyard.orchestrator.steps.waits.kind import Kind, waiting_tool
from runyard.v1.message_pb2 import WAIT_KIND_EVENT
from runyard.v1.run_pb2 import WAIT_END_ANSWERED, WAIT_END_EXPIRED, ToolFinished, Wait


class Events(Kind):
    kind, takes_early_answers = WAIT_KIND_EVENT, True
    tool = waiting_tool(
        WAIT_KIND_EVENT,
        "wait_for_event",
        "Waits until another system sends this run an event of this name, and gives its data.",
        "name",
        name={"type": "string", "minLength": 1, "maxLength": 256, "pattern": "^[^\\u0000]*$"},
        timeout_seconds={"type": "number", "minimum": 0},
    )

    def fill(self, wait: Wait, arguments: Any, limits: Limits) -> None:
        wait.name, wait.prompt = arguments["name"], f"Waiting for the event {arguments['name']!r}."
        self.with_deadline(wait, limits, arguments.get("timeout_seconds"))

    def outcome(self, wait: Wait) -> ToolFinished:
        """JSON in both cases, so that a graph's edges can tell them apart."""
        if wait.end == WAIT_END_EXPIRED:
            missed = {"event": wait.name, "timed_out": True, "message": "No such event came before the timeout."}
            return ToolFinished(result=dump_json(missed))
        if wait.end == WAIT_END_ANSWERED and not wait.is_error:
            return ToolFinished(
                result=f'{{"event":{dump_json(wait.name)},"timed_out":false,"data":{wait.answer_json}}}'
            )
        return super().outcome(wait)


KIND = Events()
