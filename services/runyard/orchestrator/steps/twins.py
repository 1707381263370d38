"""A model that asks for a write while unaware of an identical one in its run gets that one's result.

This covers one response that holds a call twice, and members that work side by side. A model that has been told of the
first write, and asks again, means it.
"""

from typing import NamedTuple

from runyard.ext.writes import canonical
from runyard.orchestrator.steps.call import RecordedCall, unknown
from runyard.v1.run_pb2 import ToolFinished

TWIN = "This run already holds the same call, and it is sent only once. The result of that one: {}"


class Asking(NamedTuple):
    """When a model asked for a call, as sequences in the log."""

    # Its agent's context, which tells of every write that ended before it.
    context: int
    # The response that holds the call.
    response: int


def first_of(step: RecordedCall, arguments_json: str, asking: Asking) -> RecordedCall | None:
    """The write that this call would repeat unknowingly. `arguments_json` are as they would go out."""
    calls = (each for each in step.means.run.fold.steps.values() if isinstance(each, RecordedCall))
    if not (alike := [each for each in calls if each.call.tool == step.call.tool and each.first_arguments]):
        return None
    wanted, scope = canonical(arguments_json), step.place.scope
    # A strategy that makes one of its model's calls for a second time, as after an error, knows of the first.
    alike = [each for each in alike if (each.place.scope, each.call.id) != (scope, step.call.id)]
    return next((each for each in alike if each.identity == wanted and _is_news(each, scope, asking)), None)


def _is_news(first: RecordedCall, scope: str, asking: Asking) -> bool:
    if first.outcome is None:
        return first.must_finish or not first.given_up
    if first.sequence > asking.response:
        return True
    # An agent hears of its own calls and of its members' writes.
    if first.outcome.is_error or first.sequence < asking.context or first.place.key.startswith(scope):
        return False
    return not any(twin.place.scope == scope and twin.sequence < asking.response for twin in first.twins)


def outcome_of(first: RecordedCall) -> ToolFinished:
    if not first.finished:
        return ToolFinished(result=TWIN.format(unknown("Its branch was stopped while it was under way.").result))
    told = first.result()
    return ToolFinished(result=TWIN.format(told.numbered or told.result), is_error=told.is_error)
