"""CSV, written out as a Markdown table so that its separator and quoting leave no trace."""

import csv
import sys

from runyard.kit.text_files import csv_rows
from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.text import decode

csv.field_size_limit(sys.maxsize)


def read_csv(file: File) -> list[Section]:
    text, lines, header = decode(file), [], ""
    try:
        records = list(csv_rows(text, strict=True))
    except csv.Error:
        file.notices.append("a quote in it is never closed, or has text after it, so its quotes were read as text")
        records = list(csv_rows(text, quoting=csv.QUOTE_NONE))
    for record in records:
        cells = [" ".join(cell.split()) for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append(f"| {' | '.join(cells)} |")
        # A title above the column names fills one cell.
        if len(cells) > 1 and not header:
            header = " | ".join(cells)
    return [Section("\n".join(lines), header)]
