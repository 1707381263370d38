"""CEL expressions, as used by `approval_when`, graphs and the checks of cases."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

MAX_EXPRESSION = 2000
CEL_TYPES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "optional", "string", "type", "uint")


@lru_cache(maxsize=1024)
def compile_expression(expression: str) -> Any:
    """Raises ValueError if it is not CEL."""
    import cel  # Slow to import, and most processes never need it.

    if len(expression) > MAX_EXPRESSION:
        raise ValueError(f"a CEL expression may have at most {MAX_EXPRESSION} characters")
    return cel.compile(expression)


def expression_problem(expression: str, variables: Collection[str]) -> str:
    """What would make it fail whatever the variables hold, or nothing."""
    try:
        used = compile_expression(expression).variables()
    except ValueError as error:
        return f"not a CEL expression: {error}"
    # A macro such as `list.all(x, ...)` brings a variable of its own.
    known = {*variables, *CEL_TYPES, *re.findall(r"\.\s*\w+\s*\(\s*(\w+)\s*,", expression)}
    unknown = [name for name in used if name not in known and name.isidentifier()]
    return f"no variable {unknown[0]!r}; there are {', '.join(variables)}" if unknown else ""


def exact_integer(digits: str) -> int | str:
    """For JSON's `parse_int`. CEL would round one that is too large for it."""
    return number if -(2**63) <= (number := int(digits)) < 2**63 else digits


def evaluate(expression: str, variables: Mapping[str, Any]) -> Any:
    """Raises ValueError whatever goes wrong."""
    try:
        return compile_expression(expression).execute(dict(variables))
    except Exception as error:
        raise ValueError(f"{expression}: {error}") from error
