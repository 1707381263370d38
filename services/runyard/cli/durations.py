"""Lengths of time as people write them."""

import re
from datetime import timedelta

SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(rf"(\d{{1,6}}(?:\.\d{{1,9}})?) *({'|'.join(SECONDS)})")


def parse_duration(text: str) -> timedelta:
    match = _DURATION.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise ValueError(f"{text[:40]!r} is not a length of time, such as 90, 30s, 10m, 2h or 7d")
    return timedelta(seconds=float(match[1]) * SECONDS[match[2]])
