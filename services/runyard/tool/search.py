"""Finds tools by words, for an agent that has more than a request should hold."""

import math
import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing

from runyard.v1.message_pb2 import ToolDefinition

MAX_WORDS = 30
# Of a name, a summary, a route and the rest of a description.
WEIGHTS = (1, 1, 0.5, 0.25)
# Splits `listCoreV1NamespacedPod` and `repos/get-content` alike.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
# What people call the things that a method does.
_VERBS = {
    "GET": "get read fetch show",
    "POST": "create add new",
    "PUT": "set replace update",
    "PATCH": "update edit change",
    "DELETE": "delete remove",
}
_FILLERS = {"a", "an", "the", "of", "for", "to", "in", "on", "my", "from", "with", "and"}


def _words(text: str) -> list[str]:
    return [word for word in map(str.lower, _WORD.findall(text)) if word not in _FILLERS]


def _parts(tool: ToolDefinition) -> list[str]:
    method, _, url = tool.address.partition(" ")
    summary, _, rest = tool.description.partition("\n")
    route = f"{_VERBS.get(method, '')} {url.partition('://')[2].partition('/')[2]}"
    return [" ".join(_words(text)) for text in (tool.name, summary[:300], route, rest[:300])]


def best_matches(tools: Sequence[ToolDefinition], query: str) -> list[ToolDefinition]:
    """A tool whose very name is in the query comes first. The rest are ranked by BM25."""
    spelt = set(query.replace(",", " ").split())
    named = [at for at, tool in enumerate(tools) if not spelt.isdisjoint([tool.name, tool.name.partition(".")[2]])]
    scores = dict.fromkeys(named, -math.inf)
    if match := " OR ".join(f'"{word}"' for word in dict.fromkeys(_words(query)[:MAX_WORDS])):
        # Each part is ranked alone, so that a long description does not weaken a match in the name.
        for weight, texts in zip(WEIGHTS, zip(*map(_parts, tools), strict=True), strict=False):
            with closing(sqlite3.connect(":memory:")) as index:
                index.execute("CREATE VIRTUAL TABLE parts USING fts5(text, tokenize=porter)")
                index.executemany("INSERT INTO parts(rowid, text) VALUES (?, ?)", enumerate(texts))
                for at, rank in index.execute("SELECT rowid, rank FROM parts(?)", [match]):
                    scores[at] = scores.get(at, 0) + weight * rank
    return [tools[at] for at in sorted(scores, key=scores.__getitem__)]
