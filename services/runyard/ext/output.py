"""Holds an agent's output to its schema."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runyard.ext.schemas import describe, fitted, schema_problems
from runyard.ext.strategies import RunContext, RunFailed, Strategy
from runyard.ext.text import dump_json, parse_json
from runyard.ext.turns import assistant_says, user_says
from runyard.v1.message_pb2 import Message

MAX_REPAIRS = 2
MAX_CANDIDATES = 100

_FENCE = re.compile(r"```(?:jsonc?|JSON)?(.*?)```", re.DOTALL)
_OPENING = re.compile(r"[\[{]")
_DECODER = json.JSONDecoder()


def _json_values(text: str) -> Iterator[Any]:
    """Each JSON object or list that stands whole in a text."""
    position = 0
    for _ in range(MAX_CANDIDATES):
        if not (opening := _OPENING.search(text, position)):
            return
        try:
            _, position = _DECODER.raw_decode(text, opening.start())
            yield parse_json(text[opening.start() : position])
        except json.JSONDecodeError as error:
            # What lies inside a broken or cut value is no answer of its own.
            if error.pos > opening.end() + 1 and opening[0] == "{":
                return
            position = max(error.pos, opening.end())
        except (ValueError, RecursionError):
            return


def json_in(text: str, schema_json: str) -> str:
    """The JSON that a model meant, if just one reading fits. Models wrap it in prose or a fence, and quote numbers."""
    if not mismatch(schema_json, text := text.strip()) and not text.startswith("```"):
        return text
    fenced: list[str] = [block.strip() for block in _FENCE.findall(text)]
    if len(fenced) == 1 and _FENCE.fullmatch(text) and not mismatch(schema_json, fenced[0]):
        return fenced[0]
    values = []
    for whole in (text, *fenced):
        with suppress(ValueError):
            values.append(parse_json(whole))
    fitting = (fitted(schema_json, value) for value in values or _json_values(text))
    readings = {dump_json(value, sort_keys=True): value for value in fitting if not schema_problems(schema_json, value)}
    if len(readings) == 1:
        return dump_json(*readings.values())
    return fenced[0] if len(fenced) == 1 else text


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
    return await _repaired(run, output) if run.agent.output_schema_json else output


async def _repaired(run: RunContext, output: str) -> str:
    schema = run.agent.output_schema_json
    output = json_in(output, schema)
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
        output = json_in(reply.text, schema)
    if problem := mismatch(schema, output):
        raise RunFailed("OUTPUT_INVALID", f"the output of {run.agent.name!r} does not fit its output_schema: {problem}")
    return output
