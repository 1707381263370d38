"""Excel workbooks: a section for each visible sheet, with its cells as Excel shows them."""

import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

import openpyxl
from openpyxl.cell.rich_text import CellRichText
from openpyxl.utils import range_boundaries

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.office import open_archive
from runyard.retrieval.formats.table import table_sections

# openpyxl makes an object of about this size for every cell of a merged or linked range.
BYTES_PER_CELL = 400
_RANGE = re.compile(rb"""(?:mergeCell|hyperlink)\s[^<>]*?\bref\s*=\s*["']([^"'<>]+)""")
_UNCALCULATED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
# In a number format: a colour or locale around a currency, padding, and the marks around literal text.
_DECORATION = re.compile(r'\[(?:\$([^-\]]*))?[^\]]*\]|[_*].|\\(.)|"([^"]*)"')
_DIGITS = re.compile(r"([^#0?]*)([#,]*[0,]*[0#])(?:\.(0*)(#*))?(?!,)([^#0?]*)")

warnings.filterwarnings("ignore", module="openpyxl")


def read_xlsx(file: File) -> Iterator[Section]:
    with open_archive(file) as archive:
        _inspect(archive, file)
    book = openpyxl.load_workbook(io.BytesIO(file.data), data_only=True, keep_links=False, rich_text=True)
    size = 0
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            file.left_out("hidden sheets")
            continue
        rows = []
        for row in _rows(sheet, file):
            # One stored string can fill any number of cells.
            size += len(row) + sum(map(len, row))
            file.check_unpacked(size)
            rows.append(row)
        yield from table_sections(rows, file, sheet.title)


def _inspect(archive: zipfile.ZipFile, file: File) -> None:
    cells = 0
    for part in map(archive.read, archive.namelist()):
        for found in _RANGE.finditer(part):
            left, top, right, bottom = range_boundaries(found[1].decode())
            cells += (abs((right or 2**14) - (left or 1)) + 1) * (abs((bottom or 2**20) - (top or 1)) + 1)
        file.check_unpacked(cells * BYTES_PER_CELL)
        if _UNCALCULATED.search(part):
            file.left_out("formulas with no saved result; open it in a spreadsheet program and save it")


def _rows(sheet: Any, file: File) -> Iterator[list[str]]:
    hidden_rows = {number for number, row in sheet.row_dimensions.items() if row.hidden or row.height == 0}
    hidden_columns = {
        number
        for column in sheet.column_dimensions.values()
        if column.hidden
        for number in range(column.min, min(column.max, 2**14) + 1)
    }
    shown: defaultdict[int, dict[int, str]] = defaultdict(dict)
    # Its public iterators would make every empty cell up to the farthest one.
    for (row, column), cell in sheet._cells.items():
        if cell.value is not None and (row in hidden_rows or column in hidden_columns):
            file.left_out("hidden rows and columns")
        elif cell.value is not None and (text := _text(cell, file)):
            shown[row][column] = text
    for merged in sheet.merged_cells.ranges:
        if text := shown.get(merged.min_row, {}).get(merged.min_col, ""):
            for row in range(merged.min_row + 1, merged.max_row + 1):
                if row in shown:
                    shown[row][merged.min_col] = text
    columns = sorted({column for cells in shown.values() for column in cells})
    for row in sorted(shown):
        yield [shown[row].get(column, "") for column in columns]


def _text(cell: Any, file: File) -> str:
    value = cell.value
    if isinstance(value, CellRichText):
        current = [piece for piece in value if not getattr(piece, "font", cell.font).strike]
        if len(current) < len(value):
            file.left_out()
        value = "".join(map(str, current))
    elif cell.font.strike or cell.number_format == ";;;" or _white_on_white(cell):
        file.left_out()
        return ""
    if isinstance(value, bool):
        value = str(value).upper()
    elif isinstance(value, int | float):
        value = _number(value, cell.number_format)
    elif isinstance(value, datetime) and value.time() == time():
        value = value.date()
    target = cell.hyperlink and cell.hyperlink.target
    return f"[{value}]({target})" if target and target != value else str(value)


def _white_on_white(cell: Any) -> bool:
    """A table's style or a condition may give it a background of which the cell knows nothing."""
    colour, sheet = cell.font.color, cell.parent
    white = colour is not None and colour.type == "rgb" and colour.rgb[-6:].upper() == "FFFFFF"
    return white and not (cell.fill.fill_type or sheet.tables or sheet.conditional_formatting)


def _number(value: float, number_format: str) -> str:
    """With its percent sign, currency, rounding and leading zeros. Under any other format, the number itself."""
    plain = f"{value:.15g}" if isinstance(value, float) else str(value)
    pattern = _DECORATION.sub(lambda found: "".join(found.groups("")), number_format.split(";")[0])
    if not (parts := _DIGITS.fullmatch(pattern)):
        return plain
    before, whole, fixed, optional, after = parts.groups("")
    scale = 100 if "%" in re.sub(r'"[^"]*"|\\.', "", number_format) else 1
    step = Decimal(1).scaleb(-len(fixed + optional))
    rounded = (abs(Decimal(plain)) * scale).quantize(step, ROUND_HALF_UP, Context(prec=999))
    units, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(len(fixed), "0")
    digits = ".".join(filter(None, [units.zfill(whole.count("0")), fraction]))
    return f"{'-' if value < 0 else ''}{before}{digits}{after}"
