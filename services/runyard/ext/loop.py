"""The tool loop that most strategies build on."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import count

from runyard.ext.strategies import Reply, RunContext
from runyard.ext.turns import as_said, tools_say
from runyard.v1.message_pb2 import Message, ToolCall, ToolDefinition, ToolResult

# Once a summary stands for some of its messages, a model is also offered this tool. `RunContext.tools` answers it.
READ_RESULT = "read_result"
# In the result of each call, wait and member that steering has stopped.
NEW_MESSAGE = "the user sent a new message"


class CallFailed(Exception):
    """Goes back to the model as its call's error."""


@dataclass(frozen=True)
class OwnTool:
    """A tool that the strategy answers itself, given the model step's number and the call's arguments."""

    definition: ToolDefinition
    answer: Callable[[int, str], Awaitable[str]]


def check_can_hear(run: RunContext) -> None:
    """For a call that the strategy answers itself, and that may lead to writes."""
    if not run.steps_left:
        raise CallFailed("The call did not run, because the agent has no model step left (max_steps).")


async def next_messages(run: RunContext, step: int) -> list[Message]:
    """What the user has sent for this model step. If that step cannot be taken, it is left for the next run."""
    return await run.steering(str(step)) if run.steps_left else []


async def answer_calls(run: RunContext, step: int, reply: Reply, own: Sequence[OwnTool] = ()) -> Message:
    """The results of all of a reply's calls, made side by side."""
    answers = {tool.definition.name: tool.answer for tool in own}
    ours = [call for call in reply.tool_calls if call.tool in answers]
    others = [call for call in reply.tool_calls if call.tool not in answers]

    async def answer(call: ToolCall) -> list[ToolResult]:
        result = ToolResult(call_id=call.id, tool=call.tool)
        try:
            check_can_hear(run)
            result.result = await answers[call.tool](step, call.arguments_json)
        except CallFailed as failure:
            result.result, result.is_error = str(failure), True
        return [result]

    async def pass_on() -> list[ToolResult]:
        return await run.tools(str(step), others, reason=reply.text) if others else []

    if not ours:
        return tools_say(await pass_on())
    results = {result.call_id: result for batch in await run.gather(pass_on(), *map(answer, ours)) for result in batch}
    return tools_say(results[call.id] for call in reply.tool_calls)


async def converse(run: RunContext, own: Sequence[OwnTool] = (), instructions: str = "") -> str:
    """Answers the model's calls until it makes none and the user has sent nothing new.

    The run's limits end a model that never stops.
    """
    messages = [*await run.context(), *await next_messages(run, 1)]
    own_definitions, schema = [tool.definition for tool in own], run.agent.output_schema_json
    steps = count(1)
    while True:
        step, tools = next(steps), [*run.tool_definitions, *own_definitions]
        reply = await run.model(str(step), messages, tools=tools, instructions=instructions, output_schema_json=schema)
        results = [await answer_calls(run, step, reply, own)] if reply.tool_calls else []
        if not (news := results + await next_messages(run, step + 1)):
            return reply.text
        messages += [as_said(reply), *news]
