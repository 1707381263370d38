"""HTML, as Markdown that keeps headings, lists and tables, and drops the inline markup that would split a phrase."""

import warnings
from collections import deque
from collections.abc import Iterator

from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from markdownify import MarkdownConverter
from w3lib.encoding import html_body_declared_encoding

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.text import decode, sections_of

NOT_CONTENT = ["script", "style", "template", "nav", "svg"]
INLINE = ["a", "b", "strong", "i", "em", "s", "del", "code", "kbd", "samp", "img", "video"]
MAX_REPEATED_CHARACTERS = 200

warnings.simplefilter("ignore", UnusualUsageWarning)


def read_html(file: File) -> Iterator[Section]:
    # A page may declare any encoding, and the detector reads that.
    return html_sections(decode(file, None) if html_body_declared_encoding(file.data) else decode(file))


def _span(cell: Tag, direction: str) -> int:
    text = str(cell.get(direction, "")).strip()
    return max(1, int(text)) if text.isdecimal() and len(text) < 4 else 1


def _repeat_merged_cells(group: Tag) -> None:
    """Markdown has no cell that spans rows. Without a copy in each, the values to its right would shift."""
    hanging: dict[int, tuple[Tag, int]] = {}
    for number, row in enumerate(group("tr", recursive=False)):
        own, column = deque(row(["td", "th"], recursive=False)), 0
        while True:
            cell, last_row = hanging.get(column, (row, -1))
            if number <= last_row:
                repeated = Tag(name="td", attrs={"colspan": str(_span(cell, "colspan"))})
                repeated.string = cell.get_text(" ", strip=True)[:MAX_REPEATED_CHARACTERS]
                own[0].insert_before(repeated) if own else row.append(repeated)
            elif own:
                cell = own.popleft()
                hanging[column] = cell, number + _span(cell, "rowspan") - 1
            else:
                break
            column += _span(cell, "colspan")


def html_sections(html: str) -> Iterator[Section]:
    page = BeautifulSoup(html, "lxml")
    for element in page(NOT_CONTENT):
        element.decompose()
    if page.title:
        page.title.name = "p"
    for raised in page("sup"):
        raised.insert(0, "^")  # Or 10⁶ would read as 106.
    for group in page(["thead", "tbody", "tfoot", "table"]):
        _repeat_merged_cells(group)
    converter = MarkdownConverter(
        strip=INLINE,
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        wrap=True,
        wrap_width=None,
    )
    return sections_of(converter.convert_soup(page))
