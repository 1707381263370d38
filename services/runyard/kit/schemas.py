"""JSON Schema checks that never fetch a remote reference."""

from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from runyard.kit.text import parse_json

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_PROBLEMS = 10
MAX_PROBLEM_LENGTH = 300


@lru_cache(maxsize=2048)
def compile_schema(schema_json: str) -> "Validator":
    """Raises ValueError, with the cause, if this is not a schema that can be used offline."""
    import jsonschema  # Slow to import.
    import referencing

    schema = parse_json(schema_json)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError("a schema must be a JSON object")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"not valid JSON Schema at {error.json_path}: {error.message[:MAX_PROBLEM_LENGTH]}") from None
    _check_references(schema, kind)
    return kind(schema, registry=referencing.Registry())


def _check_references(schema: dict[str, Any], kind: "type[Validator]") -> None:
    from jsonschema import SchemaError
    from referencing import Registry, Resource, exceptions
    from referencing.jsonschema import DRAFT202012

    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    pending = [(root, Registry[Any]().resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        keywords = resource.contents if isinstance(resource.contents, dict) else {}
        for reference in filter(None, map(keywords.get, ("$ref", "$dynamicRef"))):
            try:
                target = resolver.lookup(reference).contents
                if target is not schema:
                    kind.check_schema(target)
            except (exceptions.Unresolvable, SchemaError, TypeError, ValueError):
                raise ValueError(f"$ref {reference!r} does not point to a schema within this one") from None
        pending += [(child, resolver.in_subresource(child)) for child in resource.subresources()]


def schema_problems(schema_json: str, value: Any) -> dict[str, str]:
    """The first few ways in which a value fails a schema, by JSON path."""
    problems: dict[str, str] = {}
    try:
        for error in islice(compile_schema(schema_json).iter_errors(value), MAX_PROBLEMS):
            # A message starts with the offending value, which may be huge, and ends with the rule.
            half = MAX_PROBLEM_LENGTH // 2
            message = error.message
            message = message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"
            problems[error.json_path] = "; ".join(filter(None, [problems.get(error.json_path), message]))
    except (RecursionError, OverflowError):
        problems["$"] = "the schema refers to itself without end, or a number is too large to check"
    return problems


def describe(problems: dict[str, str]) -> str:
    return "; ".join(f"{path}: {message}" for path, message in problems.items())
