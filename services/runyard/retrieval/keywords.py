"""BM25 terms, for every script."""

import re
import unicodedata
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qdrant_edge import Bm25

# Scripts that put no space between words, or join particles to them: Thai to Khmer, kana, Han and Hangul.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]+"
)
# In a chunk of English, once stop words are gone.
TYPICAL_TERMS = 128


def folded(text: str) -> str:
    """Without the differences of case, width and spacing that a reader ignores."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def holds(text: str, phrase: str) -> bool:
    """Whether the text has this folded phrase, other than inside a longer Latin word or number."""
    text = folded(text)
    if phrase not in text:
        return False
    return not phrase.isascii() or bool(re.search(f"(?<![a-z0-9]){re.escape(phrase)}(?![a-z0-9])", text))


def passage_terms(text: str) -> dict[int, float]:
    vector = _bm25().embed_document(_words(text))
    return dict(zip(vector.indices, vector.values, strict=True))


def query_terms(text: str) -> list[int]:
    return _bm25().embed_query(_words(text)).indices


def _words(text: str) -> str:
    def characters_and_pairs(run: re.Match[str]) -> str:
        return f" {' '.join(run[0])} {' '.join(map(str.__add__, run[0], run[0][1:]))} "

    return UNSPACED.sub(characters_and_pairs, folded(text))


@cache
def _bm25() -> "Bm25":
    from qdrant_edge import Bm25, Bm25Config

    return Bm25(Bm25Config(avg_len=TYPICAL_TERMS, ascii_folding=True))
