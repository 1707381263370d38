"""The calls of one response, and the rules that hold for them together."""

from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any

from runyard.ext.writes import canonical
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.call import not_run
from runyard.orchestrator.steps.tool import ToolStep
from runyard.v1.message_pb2 import EFFECT_READ, ToolDefinition
from runyard.v1.run_pb2 import ToolFinished

NO_STEP_LEFT = "The call did not run, because the agent has no model step left in which to hear its result (max_steps)."
TWIN = "This response holds the same call more than once, and it was sent only once. The result of that: {}"


async def make_calls(
    means: Means,
    steps: Sequence[ToolStep],
    make: Callable[[ToolStep], Coroutine[Any, Any, None]],
    from_model: Mapping[ToolStep, ToolDefinition],
    steps_left: int,
) -> None:
    """`from_model` are those of the calls that a model asked for, each with its tool."""
    writes = {step: tool for step, tool in from_model.items() if tool.effect != EFFECT_READ}
    fresh = {step for step in from_model if step.place.key not in means.run.fold.steps}
    for step, tool in from_model.items():
        if not steps_left and step in fresh and (step in writes or tool.waits):
            step.finish(not_run(NO_STEP_LEFT))
    twins = await _twins(writes, fresh) if steps_left and fresh else {}
    firsts = [step for step in steps if step not in twins]
    if means.options.serial_tools:
        for step in firsts:
            await make(step)
    else:
        await means.run.branches.gather(*map(make, firsts))
    for step, first in twins.items():
        assert first.outcome
        step.finish(ToolFinished(result=TWIN.format(first.outcome.result), is_error=first.outcome.is_error))


async def _twins(writes: Mapping[ToolStep, ToolDefinition], fresh: Collection[ToolStep]) -> dict[ToolStep, ToolStep]:
    """For each write that has yet to begin, and would go out just as an earlier one does: that earlier one."""
    firsts: dict[tuple[str, str], ToolStep] = {}
    twins = {}
    calls = Counter(tool.name for tool in writes.values())
    for step, tool in writes.items():
        if calls[tool.name] > 1 and (arguments := step.first_arguments or (await step.prepare(tool)).arguments_json):
            first = firsts.setdefault((tool.name, canonical(arguments)), step)
            if step in fresh and first is not step:
                twins[step] = first
    return twins
