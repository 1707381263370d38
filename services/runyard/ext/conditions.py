"""CEL expressions, as used by `approval_when` and graphs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

MAX_EXPRESSION = 2000


@lru_cache(maxsize=1024)
def compile_expression(expression: str) -> Any:
    """Raises ValueError if it is not CEL."""
    import cel  # Slow to import, and most processes never need it.

    if len(expression) > MAX_EXPRESSION:
        raise ValueError(f"a CEL expression may have at most {MAX_EXPRESSION} characters")
    return cel.compile(expression)


def exact_integer(digits: str) -> int | str:
    """For JSON's `parse_int`. CEL would round one that is too large for it."""
    return number if -(2**63) <= (number := int(digits)) < 2**63 else digits


def evaluate(expression: str, variables: Mapping[str, Any]) -> Any:
    """Raises ValueError whatever goes wrong."""
    try:
        return compile_expression(expression).execute(dict(variables))
    except Exception as error:
        raise ValueError(f"{expression}: {error}") from error
