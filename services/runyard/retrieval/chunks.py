"""Cuts a document's sections into the passages that are indexed and cited."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from unicodedata import normalize

from runyard.v1.message_pb2 import Hit

MAX_CHARACTERS = 2000
# A phrase that a cut falls in is still whole in the next chunk.
OVERLAP = 200
MAX_HEADING = 300
# Where to cut, best first: a paragraph, a table row, a sentence, a line, a clause, a word.
BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n\n+", r"\|\n", r"[.!?]\s+|[。！？][」』”）]?\s*", r"\n", r"[,;:]\s+|[，、；：]", r"\s+")
]


class Section(NamedTuple):
    text: str
    # The headings above it, outermost first, or a table's column names.
    heading: str = ""
    page: int = 0


def chunks_of(sections: Iterable[Section]) -> Iterator[Hit]:
    """Spans count in the extracted text, which is the sections with a blank line between them."""
    offset = 0
    for text, heading, page in sections:
        heading = normalize("NFC", heading[:MAX_HEADING])
        if text := normalize("NFC", text).strip():
            for start, end in _spans(text):
                if passage := text[start:end].strip():
                    first = offset + text.index(passage[0], start)
                    yield Hit(text=passage, heading=heading, page=page, start=first, end=first + len(passage))
            offset += len(text) + 2


def indexed_text(chunk: Hit) -> str:
    """A chunk is found by its headings too."""
    return chunk.text if chunk.heading in chunk.text else f"{chunk.heading}\n{chunk.text}"


def _spans(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    while (left := len(text) - start) > MAX_CHARACTERS:
        # Even pieces, so that the last is no scrap.
        size = OVERLAP + (left - OVERLAP) // math.ceil((left - OVERLAP) / (MAX_CHARACTERS - OVERLAP))
        end = _cut(text, start + size * 2 // 3, start + min(size * 4 // 3, MAX_CHARACTERS), start + size)
        yield start, end
        start = _cut(text, end - 2 * OVERLAP, end - OVERLAP // 2, end - OVERLAP)
    yield start, len(text)


def _cut(text: str, earliest: int, latest: int, ideal: int) -> int:
    for pattern in BREAKS:
        if places := [match.end() for match in pattern.finditer(text, earliest, latest)]:
            return min(places, key=lambda place: abs(place - ideal))
    return ideal
