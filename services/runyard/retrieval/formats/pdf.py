"""PDF: a section for each page, under the heading that the document's outline gives it."""

from collections.abc import Iterator
from contextlib import closing

import pypdfium2

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File, Unreadable
from runyard.retrieval.formats.pdf_page import page_text

MAX_NAMED_PAGES = 50
# PDFium marks a word that is hyphenated across lines, and leaves the line break out.
PLAIN = str.maketrans("", "", "\ufffe\x02\r")


def read_pdf(file: File) -> Iterator[Section]:
    try:
        document = pypdfium2.PdfDocument(file.data)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise Unreadable("PASSWORD_PROTECTED", "it is encrypted, and needs a password") from None
        raise
    with closing(document):
        starts, heading, size, blank = _outline(document), "", 0, []
        for number, page in enumerate(document, 1):
            with closing(page):
                text = page_text(page, file).translate(PLAIN)
            size += len(text)
            file.check_unpacked(size)
            if not text.strip():
                blank.append(str(number))
            titles = starts.get(number, [heading])
            yield Section(text, titles[0], number)
            heading = titles[-1]
        if len(blank) == len(document):
            raise Unreadable("NO_TEXT_LAYER", "it has no text layer, as with a scanned image; run OCR on it first")
    if blank:
        more = f" and {len(blank) - MAX_NAMED_PAGES} more" if len(blank) > MAX_NAMED_PAGES else ""
        file.notice(f"no text on page {', '.join(blank[:MAX_NAMED_PAGES])}{more}; a scanned page needs OCR")


def _outline(document: pypdfium2.PdfDocument) -> dict[int, list[str]]:
    """The titles that start on each page."""
    starts: dict[int, list[str]] = {}
    for bookmark in document.get_toc():
        if (target := bookmark.get_dest()) and (index := target.get_index()) is not None:
            starts.setdefault(index + 1, []).append(bookmark.get_title())
    return starts
