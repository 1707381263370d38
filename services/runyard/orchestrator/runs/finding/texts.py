"""Search of runs' inputs. An index of trigrams gives candidates, and their text decides."""

import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, column, delete, func, insert, select, table, text

from runyard.kit.sql import Database, column_text
from runyard.orchestrator.runs.finding.tables import run_texts

# Of a longer input, this much of each end is searched.
HEAD, TAIL = 24_000, 8_000
TRIGRAM = 3
# More than this many narrow a search no further.
MAX_TRIGRAMS = 24
MERGED_PAGES = 200

_FTS = table("run_trigrams", column("rowid"), column("run_trigrams"), column("rank"))


def searchable(words: str) -> str:
    """Without case, spacing or the differences between a letter's forms."""
    return "".join(column_text(unicodedata.normalize("NFKD", words).casefold()).split())


def text_of(input: str) -> str:
    if len(input) <= HEAD + TAIL:
        return searchable(input)
    # No query has a space, so none matches across the gap.
    return f"{searchable(input[:HEAD])} {searchable(input[-TAIL:])}"


def _trigrams(words: str) -> dict[str, None]:
    return {words[start : start + TRIGRAM]: None for start in range(len(words) - TRIGRAM + 1)}


def _hashed(trigram: str) -> int:
    return zlib.crc32(trigram.encode()) >> 1


def rows_for(database: Database, texts: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    return {
        run_id: {"run_id": run_id, "text": words}
        | ({"trigrams": list(map(_hashed, _trigrams(words)))} if database.postgres else {})
        for run_id, words in texts.items()
    }


def add(connection: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    if not rows:
        return
    if connection.dialect.name == "postgresql":
        connection.execute(insert(run_texts), rows)
        return
    last = connection.scalar(select(func.max(run_texts.c.number))) or 0
    connection.execute(insert(run_texts), rows)
    # In one statement, since FTS5 writes a segment for each.
    filing = "INSERT INTO run_trigrams (rowid, text) SELECT number, text FROM run_texts WHERE number > :last"
    connection.execute(text(filing), {"last": last})


def remove(connection: Connection, run_ids: Sequence[str]) -> None:
    theirs = run_texts.c.run_id.in_(run_ids)
    if connection.dialect.name == "sqlite":
        gone = select(text("'delete'"), *run_texts.c["number", "text"]).where(theirs).order_by(run_texts.c.number)
        fts = table("run_trigrams", *map(column, names := ("run_trigrams", "rowid", "text")))
        connection.execute(insert(fts).from_select(names, gone))
    connection.execute(delete(run_texts).where(theirs))


async def scrub(database: Database) -> None:
    """FTS5 only marks what is deleted, until it merges its segments. This merges them all, a little at a time."""

    def merge(connection: Connection) -> bool:
        before = connection.scalar(select(func.total_changes()))
        connection.execute(insert(_FTS).values(run_trigrams="merge", rank=pages))
        return bool(connection.scalar(select(func.total_changes() - before)) > 1)

    # A negative count begins a merge of everything, and a positive one carries it on.
    pages = -MERGED_PAGES
    while not database.postgres and await database.transact(merge):
        pages = MERGED_PAGES


def holds(database: Database, words: str) -> ColumnElement[bool]:
    return (func.strpos if database.postgres else func.instr)(run_texts.c.text, words) > 0


def matching(database: Database, words: str) -> Select[str]:
    """The ids of all runs that hold these words, in no order. They must have a trigram."""
    trigrams = list(_trigrams(words))
    some = list(islice(trigrams, 0, None, len(trigrams) // MAX_TRIGRAMS + 1))
    if database.postgres:
        candidate = run_texts.c.trigrams.bool_op("@>")(list(map(_hashed, some)))
    else:
        quoted = " ".join('"{}"'.format(trigram.replace('"', '""')) for trigram in some)
        candidate = run_texts.c.number.in_(select(_FTS.c.rowid).where(_FTS.c.run_trigrams.bool_op("MATCH")(quoted)))
    return select(run_texts.c.run_id).where(candidate, holds(database, words))
