"""Long texts in pieces. A piece ends where it splits no personal data, since redaction would miss the halves."""

import hashlib
import re

from runyard.v1.message_pb2 import Part

LOOK_BACK = 400
# From the best place to end a piece to the worst.
_BREAKS = [re.compile(rf"(?s).*(?:{end})") for end in (r"\n", r"[.!?] (?=\D)", r"[a-z] (?=[a-z])", r'[,;"。]', " ")]


def text_of(part: Part) -> str:
    return part.text or part.reference.text or part.tool_result.numbered or part.tool_result.result


def id_of(text: str) -> str:
    """How `read_result` knows a text, in whichever run it is asked for."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def break_before(text: str, end: int, start: int = 0) -> int:
    """A place to cut at, at or a little before `end`, in the second half of what follows `start`."""
    if end >= len(text):
        return len(text)
    earliest = max(end - LOOK_BACK, (start + end) // 2)
    return next((found.end() for pattern in _BREAKS if (found := pattern.match(text, earliest, end))), end)


def piece_of(text: str, most_bytes: int, start: int = 0) -> str:
    fitting = text[start : start + most_bytes].encode()[:most_bytes].decode(errors="ignore")
    return text[start : break_before(text, start + len(fitting), start)]


def shortened(text: str, most_bytes: int) -> str:
    """Keeps both ends, since totals, errors and conclusions come last."""
    if (size := len(text.encode())) <= most_bytes:
        return text
    head = piece_of(text, most_bytes * 3 // 4)
    ending = len(text) * (most_bytes // 5) // size
    tail = break_before(text, len(text) - ending, len(text) - 3 * ending // 2)
    return (
        f"{head}\n[Left out here: characters {len(head)} to {tail} of the text with id {id_of(text)}.]\n{text[tail:]}"
    )
