"""Word documents, with their tables and footnotes."""

import io
import zipfile
from collections.abc import Iterator

import mammoth

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File, Unreadable
from runyard.retrieval.formats.html import html_sections

# Word wraps an encrypted document in the container that it also used for .doc.
OLE_SIGNATURE = bytes.fromhex("d0cf11e0a1b11ae1")


def read_docx(file: File) -> Iterator[Section]:
    if file.data.startswith(OLE_SIGNATURE):
        raise Unreadable("PASSWORD_PROTECTED", "it is encrypted with a password, or is an old .doc file")
    # zipfile never gives more than an entry declares.
    with zipfile.ZipFile(io.BytesIO(file.data)) as archive:
        file.check_unpacked(sum(entry.file_size for entry in archive.infolist()))
    converted = mammoth.convert_to_html(
        io.BytesIO(file.data),
        style_map="p.Title => h1:fresh",
        include_embedded_style_map=False,
        convert_image=lambda image: [],
    )
    return html_sections(converted.value)
