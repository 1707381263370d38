"""Text and CSV files, as people's programs save them."""

import csv
import io
import re
from typing import Any

SAMPLE_CHARACTERS = 16_000
# Excel's own line, above the data.
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?(?=\n)', re.IGNORECASE)


def read_as(data: bytes, encoding: str) -> str:
    """With `\\n` for every kind of line end. Raises UnicodeError."""
    return io.TextIOWrapper(io.BytesIO(data), encoding).read().lstrip("\ufeff")


def no_break_hint(data: bytes) -> str:
    """To follow a syntax error, whose cause may be invisible."""
    return "; look for no-break spaces, as in text from a web page" if "\xa0".encode() in data else ""


def csv_rows(text: str, **options: Any) -> Any:
    """A `csv.reader` with the file's own separator."""
    import clevercsv

    text = text.replace("\0", "")  # Padding from a fixed-width export.
    if hint := _SEPARATOR_HINT.match(text):
        separator, text = hint[1], text[hint.end() :]
    else:
        dialect = clevercsv.Detector().detect(text[:SAMPLE_CHARACTERS], delimiters=[",", ";", "\t", "|"])
        separator = (dialect and dialect.delimiter) or ","
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **options)
