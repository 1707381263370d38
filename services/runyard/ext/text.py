"""Text and JSON from outside, made safe to store and send."""

import difflib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

MAX_JSON_DEPTH = 64
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def clean(text: str) -> str:
    """Replaces lone surrogates, which protobuf cannot carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause that names the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(name[:200], list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:40]} is not a number that JSON can hold")
    return number


_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)


def _nests_deeper(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def parse_json(text: str, max_depth: int | None = None, *, mend: bool = True) -> Any:
    """Strict JSON with exact integers, and with lone surrogates mended. Raises ValueError with the cause."""
    levels = max_depth or MAX_JSON_DEPTH
    with suppress(RecursionError):
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") <= levels or not _nests_deeper(value, levels):
            return json.loads(dump_json(value)) if mend and _ESCAPED_SURROGATE.search(text) else value
    raise ValueError(f"JSON nests deeper than {levels} levels" + (" (limits.json_depth)" if max_depth else ""))


def dump_json(value: Any, *, sort_keys: bool = False) -> str:
    return clean(json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), sort_keys=sort_keys))
