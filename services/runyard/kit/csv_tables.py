"""Finds the column names in a table as people export it: under a title, or spread over two rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

Row: TypeAlias = Sequence[str]

MAX_TITLE_ROWS, SAMPLE_ROWS = 20, 200
# A number, amount, date or time.
_VALUE = re.compile(r"[-+−(]?[$€£¥]? ?[-+]?[.,]?\d[\d\s.,:/'’TZ+-]*[%$€£¥)]?")
_DATE = re.compile(r"\b\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|\b\d\d? [^\W\d]{3,9} \d{4}|\b[^\W\d]{3,9} \d\d?, \d{4}")
_NO_VALUE = {"", "-", "–", "—", "?", "n/a", "#n/a", "na", "nan", "null", "none", "tbd", "unknown"}


class Header(NamedTuple):
    # The rows before `start` are a title, and the records begin at `end`.
    start: int
    end: int
    names: list[str]
    # The row at `end` has words where the later rows have numbers, so it may be units or more names.
    doubtful: bool = False


def trimmed(row: Row) -> list[str]:
    """Without spare spaces, or empty cells at its end."""
    cells = [" ".join(cell.split()) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_header(rows: Sequence[Row]) -> Header:
    """There is at least one row, and each is trimmed and not empty."""
    rows = rows[:SAMPLE_ROWS]
    start = _below_title(rows)
    upper, *body = rows[start:]
    if len(body) < 2 or not _only_names(lower := body[0]):
        return Header(start, start + 1, list(upper))
    columns = zip_longest(*body, fillvalue="")
    over_numbers = [name for name, *cells in columns if _only_values(cells)]
    named = any(name.casefold() not in _NO_VALUE for name in over_numbers) and not any(map(_VALUE.fullmatch, lower))
    first = next(index for index, cell in enumerate(upper) if cell)
    gaps = any(below and not above for above, below in list(zip_longest(upper, lower))[first:])
    repeats = len(set(filter(None, upper))) < _filled(upper)
    if (gaps and len(lower) <= max(map(len, body[1:]))) or (named and (repeats or first or not lower[0])):
        return Header(start, start + 2, _joined(upper, lower))
    return Header(start, start + 1, list(upper), doubtful=named)


def _below_title(rows: Sequence[Row]) -> int:
    """A title's rows each hold a phrase, or a label and its value. Under them are names for all the columns."""
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if not (later := rows[index + 1 :]):
            break
        widths = Counter(map(len, later[-SAMPLE_ROWS // 2 :]))
        width = max(widths, key=lambda each: (widths[each], each))
        dated = any(cell.endswith(":") or _DATE.search(cell) for cell in row)
        names_follow = any(_only_names(each) and len(each) >= width for each in later[:-1][:MAX_TITLE_ROWS])
        if _filled(row) == 1:
            title = width > 1 and (len(row) < width or names_follow)
        elif len(row) < width:
            title = names_follow and row[0] != "" and all(row) and (len(row) == 2 or dated or not _only_names(row))
        else:
            title = names_follow and len(row) == 2 and dated and _only_names(later[0])
        if not title:
            return index
    return len(rows) - 1 if 1 < len(rows) <= MAX_TITLE_ROWS else 0


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _only_names(row: Row) -> bool:
    """A year may name a column."""
    return not any(_VALUE.fullmatch(cell) and not re.fullmatch(r"(19|20)\d\d", cell) for cell in row)


def _only_values(cells: Row) -> bool:
    filled = [cell for cell in cells if cell.casefold() not in _NO_VALUE]
    return bool(filled) and all(map(_VALUE.fullmatch, filled))


def _joined(upper: Row, lower: Row) -> list[str]:
    """A merged cell is saved in its first column only, and stands over the empty ones after it."""
    names, group = [], ""
    for above, below in zip_longest(upper, lower, fillvalue=""):
        group = above or (group if below else "")
        names.append(" ".join(dict.fromkeys(filter(None, [group, below]))))
        group = group if below else ""
    return names
