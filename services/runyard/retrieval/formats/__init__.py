"""Reads a file's bytes into chunks. Each format's libraries load on first use."""

import importlib
import resource
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from runyard.retrieval.chunks import Section, chunks_of
from runyard.v1.message_pb2 import Hit

# The module and function that read each extension.
READERS = {
    **dict.fromkeys(["", ".txt", ".text", ".rst", ".log"], ("text", "read_text")),
    **dict.fromkeys([".md", ".markdown", ".mdx"], ("text", "read_markdown")),
    **dict.fromkeys([".csv", ".tsv"], ("table", "read_csv")),
    **dict.fromkeys([".html", ".htm", ".xhtml"], ("html", "read_html")),
    ".docx": ("docx", "read_docx"),
    ".pdf": ("pdf", "read_pdf"),
}


class Unreadable(Exception):
    """Its arguments are a reason and a cause."""


@dataclass
class File:
    data: bytes
    max_unpacked_bytes: int
    # What its reader wants the user to know.
    notices: list[str] = field(default_factory=list)

    def check_unpacked(self, size: int) -> None:
        if size > self.max_unpacked_bytes:
            limit = f"{self.max_unpacked_bytes} bytes (limits.unpacked_document_bytes)"
            raise Unreadable("DOCUMENT_TOO_LARGE", f"it unpacks to more than {limit}")


def extension_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def read(extension: str, file: File) -> tuple[list[Hit], list[str]]:
    module, function = READERS[extension]
    reader: Callable[[File], Iterable[Section]] = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    try:
        chunks = list(chunks_of(reader(file))) if file.data else []
    except (Unreadable, MemoryError):
        raise
    except SystemError:  # How some C code reports a failed allocation.
        raise MemoryError from None
    except RecursionError:
        raise Unreadable("CORRUPT_DOCUMENT", "its parts nest too deeply") from None
    # Parsers raise all kinds of error for a damaged file.
    except Exception as error:
        raise Unreadable("CORRUPT_DOCUMENT", f"it is corrupt, or not a {extension} file: {error}") from None
    if not chunks:
        raise Unreadable("EMPTY_DOCUMENT", "it is empty, or has no text")
    return chunks, file.notices


def read_confined(extension: str, file: File, seconds: int, memory_bytes: int) -> tuple[list[Hit], list[str]]:
    """For a child process. The alarm ends it even inside a C library, and even if its parent has died."""
    if sys.platform == "linux":
        ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = memory_bytes if ceiling == resource.RLIM_INFINITY else min(memory_bytes, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(seconds)
    try:
        return read(extension, file)
    finally:
        signal.alarm(0)
