"""JSON Schema checks. They never fetch a remote reference, and no pattern can backtrack without end."""

import copy
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import islice
from operator import getitem
from typing import TYPE_CHECKING, Any

from runyard.ext.schema_cost import SchemaCost
from runyard.ext.text import dump_json, parse_json

# The library takes 7 MiB, so it is loaded with the first schema.
if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

MAX_PROBLEMS = 10
MAX_PROBLEM_LENGTH = 300
# A check of this many takes the library a third of a second at most.
MAX_STEPS = 10_000_000
# The library builds every problem before it gives any, at a thousand times the cost of a step. So a costlier value
# is told only of its first, and is not fitted.
MAX_EXPLAINED_STEPS = 20_000
# Even the first problem holds all those of each branch.
_BRANCHES = re.compile(r'"(?:anyOf|oneOf)"')
# One fix may bring the next to light, as when JSON in a string holds a quoted number.
FITTING_ROUNDS = 5
# Not `1.000`, which is a thousand in half the world, nor `007`.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]{0,99}))(?:\.00?)?")
_WRAPPERS = ("args", "arguments", "body", "input", "parameters", "properties", "requestBody")
_LEFT_OUT = object()

# Where in a value, and what to put there.
Fix = tuple[tuple[str | int, ...], Any]


def _path(error: "ValidationError") -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.instance_path)


def _message(error: "ValidationError") -> str:
    """A message starts with the offending value, which may be huge, and ends with the rule."""
    message, half = error.message, MAX_PROBLEM_LENGTH // 2
    return message if len(message) <= MAX_PROBLEM_LENGTH else f"{message[:half]} ... {message[-half:]}"


@lru_cache(maxsize=2048)
def compile_schema(schema_json: str) -> "Validator":
    """Raises ValueError, with the cause, if this is not a schema that can be used offline."""
    import jsonschema_rs

    schema = parse_json(schema_json)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    try:
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)
    except jsonschema_rs.ValidationError as error:
        raise ValueError(f"not valid JSON Schema at {_path(error)}: {_message(error)}") from None


@lru_cache(maxsize=256)
def _cost(schema_json: str) -> SchemaCost:
    return SchemaCost(parse_json(schema_json))


def schema_problems(schema_json: str, value: Any) -> dict[str, str]:
    """The first few ways in which a value fails a schema, by JSON path."""
    import jsonschema_rs

    validator, steps = compile_schema(schema_json), _cost(schema_json).of(value)
    if steps > MAX_STEPS:
        return {"$": "it cannot be checked, since the schema has too many branches for a value of this size and depth"}
    if validator.is_valid(value):
        return {}
    errors: Iterable[ValidationError] = ()
    if steps <= MAX_EXPLAINED_STEPS:
        errors = islice(validator.iter_errors(value), MAX_PROBLEMS)
    elif steps <= 5 * MAX_EXPLAINED_STEPS or not _BRANCHES.search(dump_json(parse_json(schema_json))):
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as first:
            errors = [first]
    problems: dict[str, str] = {}
    for error in errors:
        problems[_path(error)] = "; ".join(filter(None, [problems.get(_path(error)), _message(error)]))
    return problems or {"$": "it does not meet the schema, and is too large for the place to be found"}


def describe(problems: dict[str, str]) -> str:
    return "; ".join(f"{path}: {message}" for path, message in problems.items())


def folded(name: str) -> str:
    """What `customerId`, `Customer-ID` and `customer_id` have in common."""
    return name.casefold().replace("_", "").replace("-", "")


def fitted(schema_json: str, value: Any) -> Any:
    """The value with those near-misses put right that have exactly one reading, such as "5" for an integer.

    A value that meets the schema comes back as it is. One that still fails it keeps the faults that would take a guess.
    """
    validator, cost = compile_schema(schema_json), _cost(schema_json)
    if cost.of(value) > MAX_EXPLAINED_STEPS or validator.is_valid(value):
        return value
    schema, holder = parse_json(schema_json), [copy.deepcopy(value)]
    for _ in range(FITTING_ROUNDS):
        fixes = [fix for error in validator.iter_errors(holder[0]) for fix in _fixes(error, schema, holder[0])]
        changed: set[tuple[str | int, ...]] = set()
        for path, new in sorted(fixes, key=lambda fix: len(fix[0])):
            if changed.isdisjoint(path[:length] for length in range(len(path) + 1)):
                changed.add(path)
                *above, last = (0, *path)
                parent: Any = reduce(getitem, above, holder)
                if new is _LEFT_OUT:
                    del parent[last]
                else:
                    parent[last] = new
        if not changed or cost.of(holder[0]) > MAX_EXPLAINED_STEPS:
            break
    return holder[0]


def _fixes(error: "ValidationError", schema: Any, whole: Any) -> list[Fix]:
    """What would cure this error, or nothing if no change would, or more than one."""
    from jsonschema_rs import ValidationErrorKind as Kind

    path, kind = tuple(error.instance_path), error.kind
    try:
        value = reduce(getitem, path, whole)
    except (LookupError, TypeError):
        return []
    readings: Sequence[Any] = ()
    if value is None:
        # Models write null for what they mean to leave out. In a map, though, null often means "delete this key".
        return [(path, _LEFT_OUT)] if path and _is_declared(path[-1], error.evaluation_path) else []
    if isinstance(kind, Kind.AnyOf | Kind.OneOfNotValid):
        branches = ([_fixes(each, schema, whole) for each in errors] for errors in kind.context)
        cures = _distinct([dict(fix for fixes in branch for fix in fixes) for branch in branches if all(branch)])
        return list(cures[0].items()) if len(cures) == 1 else []
    if isinstance(kind, Kind.Type):
        readings = _distinct([reading for wanted in kind.types for reading in _as_type(value, wanted)])
    elif isinstance(kind, Kind.Enum | Kind.Constant):
        options = kind.options if isinstance(kind, Kind.Enum) else [kind.expected_value]
        readings = [option for option in options if _spelling(option) == _spelling(value)]
    elif isinstance(kind, Kind.Required | Kind.AdditionalProperties):
        with suppress(LookupError, TypeError):
            readings = _renamed(value, reduce(getitem, error.schema_path[:-1], schema)["properties"])
    return [(path, readings[0])] if len(readings) == 1 else []


def _is_declared(key: str | int, keywords: Sequence[str | int]) -> bool:
    inward = [at for at, word in enumerate(keywords) if word in ("properties", "additionalProperties", "items")]
    return isinstance(key, str) and any(list(keywords[at : at + 2]) == ["properties", key] for at in inward[-2:])


def _distinct(readings: Sequence[Any]) -> list[Any]:
    return list({repr(reading): reading for reading in readings}.values())


def _spelling(value: Any) -> str:
    return (value if isinstance(value, str) else dump_json(value)).strip().casefold()


def _as_type(value: Any, wanted: str) -> list[Any]:
    if not isinstance(value, str):
        # A fraction has lost its spelling: 1.10 may have been a version.
        return [str(value)] if wanted == "string" and type(value) is int else [[value]] if wanted == "array" else []
    text = value.strip()
    if wanted in ("integer", "number") and (whole := _WHOLE_NUMBER.fullmatch(text)):
        return [int(whole[1])]
    with suppress(ValueError):
        parsed = parse_json(text.lower() if wanted == "boolean" else text)
        if {float: "number", bool: "boolean", list: "array", dict: "object", type(None): "null"}.get(
            type(parsed)
        ) == wanted:
            return [parsed]
    # `a, b` may be one item or two.
    return [[value]] if wanted == "array" and text and not re.search(r"[,;|\n\[]", text) else []


def _renamed(value: dict[str, Any], declared: Any) -> list[Any]:
    """With `orderId` as `order_id`, or without a needless `{"arguments": ...}` around it."""
    for wrapper in _WRAPPERS:
        inner = value.get(wrapper)
        if isinstance(inner, dict) and wrapper not in declared and value.keys().isdisjoint(inner):
            return [{key: item for key, item in value.items() if key != wrapper} | inner]
    renamed = {}
    for key, item in value.items():
        meant = [] if key in declared else [name for name in declared if folded(name) == folded(key)]
        renamed[meant[0] if len(meant) == 1 else key] = item
    return [renamed] if len(renamed) == len(value) and renamed.keys() != value.keys() else []
