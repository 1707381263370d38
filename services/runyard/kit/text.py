"""Text and JSON from outside, made safe to store and send."""

import json
import math
from typing import Any

MAX_JSON_DEPTH = 64


def clean(text: str) -> str:
    """Replaces lone surrogates, which protobuf cannot carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def column_text(text: str) -> str:
    """Also replaces NUL, which PostgreSQL cannot store as text."""
    return clean(text).replace("\0", "\ufffd")


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:40]} is not a number that JSON can hold")
    return number


def parse_json(text: str, max_depth: int = MAX_JSON_DEPTH) -> Any:
    """Strict JSON with exact integers. Raises ValueError with the cause."""
    too_deep = f"JSON nests deeper than {max_depth} levels (limits.json_depth)"
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError(too_deep) from None
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(too_deep)


def dump_json(value: Any, *, sort_keys: bool = False) -> str:
    return clean(json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), sort_keys=sort_keys))
