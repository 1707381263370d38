"""Holds an agent's output to its schema."""

from runyard.ext import RunContext, RunFailed, Strategy
from runyard.ext.schemas import describe, schema_problems
from runyard.ext.text import parse_json
from runyard.orchestrator.strategies.turns import assistant_says, user_says
from runyard.v1.message_pb2 import Message

MAX_REPAIRS = 2


def unfenced(text: str) -> str:
    """Models like to wrap JSON in a Markdown code fence."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        return text[3:-3].removeprefix("json").strip()
    return text


def text_problems(schema_json: str, text: str, max_depth: int | None = None) -> dict[str, str]:
    """Why a text is not JSON that fits a schema, by path. A schema for a string also takes plain text."""
    try:
        problems = schema_problems(schema_json, parse_json(text, max_depth))
    except ValueError as error:
        problems = {"$": f"not JSON: {error}"}
    if problems and parse_json(schema_json).get("type") == "string":
        return schema_problems(schema_json, text)
    return problems


def mismatch(schema_json: str, text: str) -> str:
    return describe(text_problems(schema_json, text))


async def perform(run: RunContext, strategy: Strategy) -> str:
    """Runs a strategy to the agent's output."""
    output = await strategy.run(run)
    if not isinstance(output, str):
        raise RunFailed("STRATEGY_ERROR", f"strategy {strategy.name!r} returned {type(output).__name__}, not text")
    return await _repaired(run, unfenced(output)) if run.agent.output_schema_json else output


async def _repaired(run: RunContext, output: str) -> str:
    schema = run.agent.output_schema_json
    repairs: list[Message] = []
    for attempt in range(1, MAX_REPAIRS + 1):
        if not (problem := mismatch(schema, output)):
            return output
        request = f"That answer cannot be used: {problem}\nGive it again as JSON alone, fitting this schema:\n{schema}"
        repairs += [assistant_says(output), user_says(request)]
        messages = [*await run.context(), *repairs]
        try:
            reply = await run.model(f"_repair.{attempt}", messages, output_schema_json=schema, aside=True)
        except RunFailed as failure:
            if failure.reason == "STEP_LIMIT":
                break
            raise
        output = unfenced(reply.text)
    if problem := mismatch(schema, output):
        raise RunFailed("OUTPUT_INVALID", f"the output of {run.agent.name!r} does not fit its output_schema: {problem}")
    return output
