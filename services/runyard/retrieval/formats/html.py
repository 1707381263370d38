"""HTML, as Markdown that keeps headings, lists and tables, and drops the inline markup that would split a phrase."""

import warnings
from collections.abc import Iterator

from bs4 import BeautifulSoup, UnusualUsageWarning
from markdownify import MarkdownConverter
from w3lib.encoding import html_body_declared_encoding

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.text import decode, sections_of

NOT_CONTENT = ["script", "style", "template", "nav", "svg"]
INLINE = ["a", "b", "strong", "i", "em", "s", "del", "code", "kbd", "samp", "img", "video"]

warnings.simplefilter("ignore", UnusualUsageWarning)


def read_html(file: File) -> Iterator[Section]:
    # A page may declare any encoding, and the detector reads that.
    return html_sections(decode(file, None) if html_body_declared_encoding(file.data) else decode(file))


def html_sections(html: str) -> Iterator[Section]:
    page = BeautifulSoup(html, "lxml")
    for element in page(NOT_CONTENT):
        element.decompose()
    if page.title:
        page.title.name = "p"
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
