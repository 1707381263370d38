"""What Word, Excel and PowerPoint files share: each is a zip archive of XML parts."""

import io
import zipfile

from runyard.retrieval.formats import File, Unreadable

# Office wraps an encrypted file in the container that it also used for its older formats.
OLE_SIGNATURE = bytes.fromhex("d0cf11e0a1b11ae1")


def open_archive(file: File) -> zipfile.ZipFile:
    if file.data.startswith(OLE_SIGNATURE):
        raise Unreadable("PASSWORD_PROTECTED", "it is encrypted with a password, or is an old .doc, .xls or .ppt file")
    archive = zipfile.ZipFile(io.BytesIO(file.data))
    # zipfile never gives more than an entry declares.
    file.check_unpacked(sum(entry.file_size for entry in archive.infolist()))
    return archive
