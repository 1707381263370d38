"""JSON Schema checks. They never fetch a remote reference, and no pattern can backtrack without end."""

from functools import lru_cache
from itertools import islice
from typing import Any

import jsonschema_rs

from runyard.ext.text import dump_json, parse_json

MAX_PROBLEMS = 10
MAX_PROBLEM_LENGTH = 300
# The library finds every problem before it gives any, so a larger value is told only of its first.
MAX_EXPLAINED_LENGTH = 10_000


def _path(error: jsonschema_rs.ValidationError) -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.instance_path)


def _message(error: jsonschema_rs.ValidationError) -> str:
    """A message starts with the offending value, which may be huge, and ends with the rule."""
    message, half = error.message, MAX_PROBLEM_LENGTH // 2
    return message if len(message) <= MAX_PROBLEM_LENGTH else f"{message[:half]} ... {message[-half:]}"


@lru_cache(maxsize=2048)
def compile_schema(schema_json: str) -> jsonschema_rs.Validator:
    """Raises ValueError, with the cause, if this is not a schema that can be used offline."""
    schema = parse_json(schema_json)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    try:
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)
    except jsonschema_rs.ValidationError as error:
        raise ValueError(f"not valid JSON Schema at {_path(error)}: {_message(error)}") from None


def schema_problems(schema_json: str, value: Any) -> dict[str, str]:
    """The first few ways in which a value fails a schema, by JSON path."""
    validator = compile_schema(schema_json)
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as first:
        problems: dict[str, str] = {}
        small = len(dump_json(value)) <= MAX_EXPLAINED_LENGTH
        for error in islice(validator.iter_errors(value), MAX_PROBLEMS) if small else [first]:
            problems[_path(error)] = "; ".join(filter(None, [problems.get(_path(error)), _message(error)]))
        return problems
    return {}


def describe(problems: dict[str, str]) -> str:
    return "; ".join(f"{path}: {message}" for path, message in problems.items())
