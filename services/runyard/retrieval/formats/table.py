"""Tables, written out as Markdown so that a separator and quoting leave no trace."""

import csv
import sys
from collections.abc import Iterable

from runyard.kit.csv_tables import Row, find_header, trimmed
from runyard.kit.secret_patterns import is_secret_field
from runyard.kit.text_files import csv_rows
from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.text import decode

csv.field_size_limit(sys.maxsize)


def read_csv(file: File) -> list[Section]:
    text = decode(file)
    try:
        rows = list(csv_rows(text, strict=True))
    except csv.Error:
        file.notice("a quote in it is never closed, or has text after it, so its quotes were read as text")
        rows = list(csv_rows(text, quoting=csv.QUOTE_NONE))
    return table_sections(rows, file)


def table_sections(table: Iterable[Row], file: File, sheet: str = "") -> list[Section]:
    """The column names head every chunk. A title stays in the text, above them."""
    if not (rows := [cells for row in table if (cells := trimmed(row))]):
        return []
    header, place = find_header(rows), f"sheet {sheet!r}: " if sheet else ""
    columns = " | ".join(header.names) if len(header.names) > 1 else ""
    if header.doubtful:
        file.notice(f"{place}the row under the header may be a second header row; the columns are {columns[:200]}")
    elif header.end > 1:
        cause = "the header has two rows" if header.end - header.start > 1 else "there is a title above the header"
        file.notice(f"{place}{cause}; the columns are {columns[:200]}")
    body = rows[header.end :]
    if file.secrets != "keep" and (secret := {n for n, name in enumerate(header.names) if is_secret_field(name)}):
        body = [[file.masked() if cell and n in secret else cell for n, cell in enumerate(row)] for row in body]
    title = [" ".join(filter(None, row)) for row in rows[: header.start]]
    lines = [f"| {' | '.join(row)} |" for row in [header.names, *body]]
    return [Section("\n".join([*title, *lines]), " > ".join(filter(None, [sheet, columns])))]
