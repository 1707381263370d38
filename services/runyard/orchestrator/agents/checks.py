"""What can be seen to be wrong from an agent's own definition. Problems are (field, message) pairs."""

from collections.abc import Mapping

from runyard.ext import Problems, Strategy
from runyard.ext.conditions import expression_problem
from runyard.ext.output import mismatch
from runyard.ext.problems import may_call, repeats, under
from runyard.ext.schemas import compile_schema, describe
from runyard.ext.text import suggest
from runyard.kit.errors import InvalidArgument
from runyard.orchestrator.agents.team import name_of, references
from runyard.v1.agent_pb2 import Agent, Example

CHECK_VARIABLES = ("input", "output", "data", "calls", "seconds", "cost_usd", "tokens")


def refuse(problems: Problems) -> None:
    fields: dict[str, str] = {}
    for field, message in problems:
        fields.setdefault(field, message)
    if fields:
        raise InvalidArgument("INVALID_DEFINITION", describe(fields), fields=fields)


def own_problems(agent: Agent, strategies: Mapping[str, Strategy]) -> Problems:
    if agent.strategy and agent.strategy not in strategies:
        yield "strategy", f"no strategy {agent.strategy!r}{suggest(agent.strategy, strategies)}"
    elif problems := strategies[agent.strategy or "tool_loop"].problems:
        yield from problems(agent)
    if agent.limits.HasField("timeout") and agent.limits.timeout.ToNanoseconds() <= 0:
        yield "limits.timeout", "must be more than 0"
    yield from repeats("tools[{}]", agent.tools)
    yield from _name_problems(agent)
    yield from _schema_problems(agent)
    if agent.graph.nodes and not agent.strategy:
        yield "strategy", "an agent with a graph needs `strategy: graph`"


def _name_problems(agent: Agent) -> Problems:
    """A strategy knows its members and tools by name alone."""
    known: dict[str, str] = {}
    for field, reference in references(agent):
        name = name_of(reference)
        if known.setdefault(name, reference) != reference:
            yield field, f"{known[name]!r} and {reference!r} cannot both be in one team"
        if name in agent.tools:
            yield field, f"{name!r} is also the name of one of the agent's tools"
    yield from repeats("members[{}]", agent.members)


def _schema_problems(agent: Agent) -> Problems:
    schemas = {"input_schema_json": agent.input_schema_json, "output_schema_json": agent.output_schema_json}
    broken = dict(_unusable(schemas))
    yield from broken.items()
    yield from repeats("examples[{}].name", [example.name for example in agent.examples])
    for index, example in enumerate(agent.examples):
        yield from under(f"examples[{index}]", example_problems(example))
        if example.vars:
            yield (
                f"examples[{index}].vars",
                "all who may run an agent can read and test its examples, so they take no vars",
            )
        if example.input and "input_schema_json" not in broken:
            yield from under(f"examples[{index}]", input_problems(agent, example.input))
        for position, tool in enumerate(example.tools_called):
            if not may_call(agent, tool) and not any(references(agent)):
                yield f"examples[{index}].tools_called[{position}]", f"{tool!r} is not one of the agent's tools"


def example_problems(example: Example) -> Problems:
    if not example.input:
        yield "input", "an example needs an input"
    yield from check_problems(example)
    calls = {f"tool_results[{index}]": call for index, call in enumerate(example.tool_results)}
    for index, turn in enumerate(example.history):
        if turn.HasField("call"):
            calls[f"history[{index}].call"] = turn.call
        elif not (turn.user or turn.assistant or turn.summary):
            yield f"history[{index}]", "it needs a `user`, `assistant` or `summary` text, or a `call`"
    yield from ((f"{path}.tool", "a call needs a tool") for path, call in calls.items() if not call.tool)


def check_problems(example: Example) -> Problems:
    yield from _unusable({"output_schema_json": example.output_schema_json})
    for index, check in enumerate(example.checks):
        if problem := expression_problem(check, CHECK_VARIABLES):
            yield f"checks[{index}]", problem


def _unusable(schemas: dict[str, str]) -> Problems:
    for field, schema in schemas.items():
        try:
            if schema:
                compile_schema(schema)
        except ValueError as error:
            yield field, str(error)


def input_problems(agent: Agent, text: str) -> Problems:
    if agent.input_schema_json and (problem := mismatch(agent.input_schema_json, text)):
        yield "input", f"does not fit the input_schema of {agent.name!r}: {problem}"
