"""HTML pages."""

from collections.abc import Iterator

from w3lib.encoding import html_body_declared_encoding

from runyard.kit.html_text import visible_text
from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.text import decode, sections_of


def read_html(file: File) -> Iterator[Section]:
    # A page may declare any encoding, and the detector reads that.
    html = decode(file, None) if html_body_declared_encoding(file.data) else decode(file)
    return sections_of(markdown_of(html, file))


def markdown_of(html: str, file: File) -> str:
    markdown, dropped = visible_text(html)
    if dropped:
        file.left_out()
    return markdown
