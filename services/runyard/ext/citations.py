"""Passages as a model is shown them, and the marks, such as `[2]`, by which it cites them."""

import html
import re
from collections.abc import Sequence

from runyard.v1.message_pb2 import Hit, Reference

_TAG = re.compile(r"<(?=[\s/]*+reference)", re.IGNORECASE)
# Not after a Latin word, as in `items[0]`.
_MARK = re.compile(r"(?<!\w)\[(\d{1,4}(?:, ?\d{1,4})*)\]", re.ASCII)


def delimited(reference: Reference) -> str:
    """Inside tags that its text cannot close."""
    label, source = (html.escape(" ".join(value.split())) for value in (reference.label, reference.source))
    return f'<reference label="{label}" source="{source}">\n{_TAG.sub("&lt;", reference.text)}\n</reference>'


def place_of(hit: Hit) -> str:
    return f"{hit.document}, page {hit.page}" if hit.page else hit.document


def cited(text: str, hits: Sequence[Hit]) -> dict[int, Hit]:
    """By number, the passages that a text cites, or all if it cites none."""
    marks = {int(number) for mark in _MARK.findall(text) for number in mark.split(",")}
    numbered = dict(enumerate(hits, 1))
    return {number: hit for number, hit in numbered.items() if number in marks} or numbered


def with_sources_named(text: str, places: Sequence[str]) -> str:
    """For text that outlives its run: in another, `[2]` is another passage."""
    known = dict(enumerate(places, 1))

    def named(mark: re.Match[str]) -> str:
        meant = [known.get(int(number), "") for number in mark[1].split(",")]
        return f"({'; '.join(meant)})" if all(meant) else mark[0]

    return _MARK.sub(named, text)
