"""CSV, written out as a Markdown table so that its separator and quoting leave no trace."""

import csv
import io
import re
import sys

import clevercsv

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.text import decode

SAMPLE_CHARACTERS = 16_000
# Excel's own line, above the data.
SEPARATOR_HINT = re.compile(r"\A\"?sep=.\"?\n")

csv.field_size_limit(sys.maxsize)


def read_csv(file: File) -> list[Section]:
    text = SEPARATOR_HINT.sub("", decode(file))
    dialect = clevercsv.Detector().detect(text[:SAMPLE_CHARACTERS], delimiters=[",", ";", "\t", "|"])
    records = csv.reader(io.StringIO(text), delimiter=(dialect and dialect.delimiter) or ",", skipinitialspace=True)
    lines, header = [], ""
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
