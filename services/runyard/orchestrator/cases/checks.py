"""The checks of a case that need no model."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from runyard.ext.conditions import evaluate, exact_integer
from runyard.ext.schemas import describe, schema_problems
from runyard.ext.text import dump_json, parse_json
from runyard.orchestrator.steps.replay import function_of
from runyard.v1.agent_pb2 import Example
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.run_pb2 import Run

QUOTED = 300


def misses_of(example: Example, run: Run, log: Sequence[LogEntry]) -> Iterator[str]:
    calls = [entry for entry in log if entry.event.HasField("tool_finished")]
    # A call that was refused or failed is not what a case means by a call. One that was held back is.
    results = [entry.event.tool_finished for entry in calls]
    called = {result.tool for result in results if result.diverged or not result.is_error}
    called |= {function_of(tool, run.agent) for tool in called}
    for text in example.contains:
        if text not in run.output:
            yield f"the output lacks {text[:QUOTED]!r}: {run.output[:QUOTED]!r}"
    for tool in example.tools_called:
        if tool not in called:
            yield f"{tool} was not called with success"
    if example.output_schema_json and (problems := _schema_problems(example.output_schema_json, run.output)):
        yield f"the output does not fit the schema: {problems}"
    facts = _facts(run, calls) if example.checks else {}
    for check in example.checks:
        try:
            if (value := evaluate(check, facts)) is False:
                yield f"it is not true that {check}"
            elif value is not True:
                yield f"{check} gives {str(value)[:QUOTED]!r}, which is neither true nor false"
        except ValueError as error:
            yield f"a check could not be worked out: {str(error)[: len(check) + QUOTED]}"


def _schema_problems(schema_json: str, output: str) -> str:
    try:
        return describe(schema_problems(schema_json, parse_json(output)))
    except ValueError as error:
        return str(error)


def _facts(run: Run, calls: Sequence[LogEntry]) -> dict[str, Any]:
    """The values of `CHECK_VARIABLES`."""
    return {
        "input": run.input,
        "output": run.output,
        "data": _json_or_none(run.output),
        "calls": [
            {
                "tool": entry.event.tool_finished.tool,
                "function": function_of(entry.event.tool_finished.tool, run.agent),
                "args": _json_or_none(entry.call.arguments_json) or {},
                "result": entry.event.tool_finished.result,
                "is_error": entry.event.tool_finished.is_error,
                "held_back": entry.event.tool_finished.diverged,
            }
            for entry in calls
        ],
        "seconds": run.active_time.ToTimedelta().total_seconds(),
        "cost_usd": run.usage.cost_usd,
        "tokens": run.usage.input_tokens + run.usage.output_tokens,
    }


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(dump_json(parse_json(text)), parse_int=exact_integer)
    except ValueError:
        return None
