"""Search of runs' inputs. An index of trigrams gives candidates, and their text decides."""

import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, column, delete, func, insert, literal, select, table

from runyard.kit.sql import Database, column_text, upsert
from runyard.orchestrator.runs.finding.tables import run_texts

# Of a longer input, this much of each end is searched.
HEAD, TAIL = 24_000, 8_000
TRIGRAM = 3
# More than this many narrow a search no further.
MAX_TRIGRAMS = 24
MERGED_PAGES = 200

_FTS = table("run_trigrams", column("rowid"), column("run_trigrams"), column("text"), column("rank"))


def searchable(words: str) -> str:
    """Without case, spacing or the differences between a letter's forms."""
    return "".join(column_text(unicodedata.normalize("NFKD", words).casefold()).split())


def _text_of(input: str) -> str:
    if len(input) <= HEAD + TAIL:
        return searchable(input)
    # No query has a space, so none matches across the gap.
    return f"{searchable(input[:HEAD])} {searchable(input[-TAIL:])}"


def _trigrams(words: str) -> dict[str, None]:
    return {words[start : start + TRIGRAM]: None for start in range(len(words) - TRIGRAM + 1)}


def _hashed(trigram: str) -> int:
    return zlib.crc32(trigram.encode()) >> 1


def _number(run_id: str) -> int:
    """Sorts as the id does: its microsecond, and one byte of the rest."""
    return int(run_id.removeprefix("run_")[:16], 16)


def row_for(database: Database, run_id: str, input: str) -> dict[str, Any]:
    words = _text_of(input)
    extra = {"trigrams": list(map(_hashed, _trigrams(words)))} if database.postgres else {"number": _number(run_id)}
    return {"run_id": run_id, "text": words} | extra


def _tell_fts(connection: Connection, run_ids: Sequence[str], command: str | None) -> None:
    """In one statement, since FTS5 writes a segment for each."""
    theirs = select(literal(command), *run_texts.c["number", "text"]).where(run_texts.c.run_id.in_(run_ids))
    connection.execute(insert(_FTS).from_select(["run_trigrams", "rowid", "text"], theirs.order_by(run_texts.c.number)))


def add(connection: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(upsert(run_texts).on_conflict_do_nothing(), rows)
    if rows and connection.dialect.name == "sqlite":
        _tell_fts(connection, [row["run_id"] for row in rows], None)


def remove(connection: Connection, run_ids: Sequence[str]) -> None:
    if connection.dialect.name == "sqlite":
        _tell_fts(connection, run_ids, "delete")
    connection.execute(delete(run_texts).where(run_texts.c.run_id.in_(run_ids)))


async def scrub(database: Database) -> None:
    """FTS5 only marks what is deleted, until it merges its segments. This merges them all, a little at a time."""

    def merge(connection: Connection) -> bool:
        before = connection.execute(select(func.total_changes())).scalar_one()
        connection.execute(insert(_FTS).values(run_trigrams="merge", rank=pages))
        return bool(connection.execute(select(func.total_changes() - before)).scalar_one() > 1)

    # A negative count begins a merge of everything, and a positive one carries it on.
    pages = -MERGED_PAGES
    while not database.postgres and await database.transact(merge):
        pages = MERGED_PAGES


def holds(database: Database, words: str) -> ColumnElement[bool]:
    return (func.strpos if database.postgres else func.instr)(run_texts.c.text, words) > 0


def matching(database: Database, words: str, before: str) -> tuple[Select[str], ColumnElement[str]]:
    """The ids of earlier runs that hold these words, newest first. The words must have a trigram."""
    trigrams, run_id = list(_trigrams(words)), run_texts.c.run_id
    some = trigrams[:: len(trigrams) // MAX_TRIGRAMS + 1]
    found = select(run_id).where(holds(database, words), run_id < before)
    if database.postgres:
        # GIN knows no order. All matches are sorted first, so that only a page's worth is looked up.
        every = (
            found.where(run_texts.c.trigrams.bool_op("@>")(list(map(_hashed, some)))).cte().prefix_with("MATERIALIZED")
        )
        ordered = select(every).order_by(every.c.run_id.desc()).offset(0).subquery().c.run_id
        return select(ordered).order_by(ordered.desc()), ordered
    quoted = " ".join('"{}"'.format(trigram.replace('"', '""')) for trigram in some)
    found = found.join_from(_FTS, run_texts, run_texts.c.number == _FTS.c.rowid).order_by(_FTS.c.rowid.desc())
    return found.where(_FTS.c.run_trigrams.bool_op("MATCH")(quoted), _FTS.c.rowid <= _number(before) | 0xFF), run_id
