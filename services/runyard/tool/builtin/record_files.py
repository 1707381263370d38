"""Reads a table of records from JSON or CSV."""

import codecs
import csv
import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from runyard.ext.text import parse_json
from runyard.kit.csv_tables import SAMPLE_ROWS, find_header, trimmed
from runyard.kit.text_files import csv_rows, read_as

UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def read_records(path: Path, max_bytes: int) -> list[dict[str, Any]]:
    """Raises ValueError with the cause."""
    reader = {".json": _json, ".csv": _table, ".tsv": _table}.get(path.suffix.lower())
    if reader is None:
        raise ValueError("the name must end in .json, .csv or .tsv")
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"the file is larger than {max_bytes} bytes (limits.document_bytes)")
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from None
    # A guess at an older encoding could misspell a name, and nobody would be told.
    with suppress(UnicodeError):
        text = read_as(data, "utf-16" if data.startswith(UTF_16_MARKS) else "utf-8")
        # A NUL at the start means UTF-16 with no mark.
        if "\0" not in text[:2]:
            return reader(text)
    raise ValueError("the file is not UTF-8; save it as UTF-8")


def _json(text: str) -> list[dict[str, Any]]:
    try:
        records = parse_json(text)
    except ValueError as error:
        raise ValueError(f"the file is not valid JSON: {error}") from None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError("the JSON must be a list of objects")
    return records


def _table(text: str) -> list[dict[str, Any]]:
    """Every value stays text, so that 007 and 1,50 are never misread."""
    reader = csv_rows(text, strict=True)
    try:
        rows = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None
    if not rows:
        raise ValueError("the file is empty")
    header = find_header([trimmed(cells) for _, cells in rows[:SAMPLE_ROWS]])
    header_line, body = rows[header.end - 1][0], rows[header.end :]
    if header.doubtful:
        raise ValueError(
            f"line {body[0][0]} looks like a second header row, with words above numbers; keep one row of column "
            "names, or if it is a record, move it further down"
        )
    # Where one of two header rows names every column, the other only groups them or gives their units.
    header_rows = [cells for _, cells in rows[header.start : header.end]]
    complete = (cells for cells in reversed(header_rows) if len(set(filter(None, cells))) == len(header.names))
    columns = next(complete, header.names)
    if body and _is_total(body[-1][1], [cells for _, cells in body[:-1]]):
        body.pop()
    names = [name for name in columns if name]
    if len(set(names)) < len(names):
        raise ValueError(f"line {header_line}: the header has the column {max(names, key=names.count)!r} twice")
    records = []
    for line, cells in body:
        record = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
        if len(record) < len(names) or sum(map(bool, record.values())) < sum(map(bool, cells)):
            raise ValueError(
                f"line {line} does not fit the {len(names)} named columns of line {header_line}; a record has a "
                "value for each, and values that hold the separator need quotes"
            )
        if cells not in header_rows:
            records.append(record)
    return records


def _is_total(row: list[str], above: list[list[str]]) -> bool:
    """A record may be named Total, so one of its numbers must also be its column's sum."""

    def number(cell: str) -> Decimal:
        # The last point or comma starts the fraction, unless three digits follow it.
        return Decimal(re.sub(r"[^\d.,-]|[.,](?=.*[.,])|[.,](?=\d{3}$)", "", cell).replace(",", ".") or 0)

    if TOTAL.fullmatch(next(filter(None, row))):
        for total, *cells in zip(row, *above, strict=False):
            with suppress(ArithmeticError):
                if number(total) and number(total) == sum(map(number, cells)):
                    return True
    return False
