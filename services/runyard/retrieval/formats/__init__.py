"""Reads a file's bytes into chunks. Each format's libraries load on first use."""

import importlib
import re
import resource
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

from runyard.ext.text import clean
from runyard.kit.secret_patterns import secrets_in
from runyard.retrieval.chunks import Section, chunks_of
from runyard.v1.message_pb2 import Hit

SOURCE_CODE = """
    .py .pyi .js .jsx .mjs .cjs .ts .tsx .vue .svelte .css .scss .go .rs .java .kt .kts .scala .groovy .gradle .c .h .cc
    .cpp .hpp .cs .fs .swift .m .rb .php .pl .lua .r .jl .dart .ex .exs .erl .hs .clj .zig .sh .bash .zsh .ps1 .bat .sql
    .proto .graphql .tf .hcl .cmake .mk .toml .ini .cfg .conf .properties .xml .jsonc .mod
"""
# The module and function that read each extension.
READERS = {
    **dict.fromkeys(["", ".txt", ".text", ".rst", ".log"], ("text", "read_text")),
    **dict.fromkeys([".md", ".markdown", ".mdx"], ("markdown", "read_markdown")),
    **dict.fromkeys([".csv", ".tsv"], ("table", "read_csv")),
    **dict.fromkeys([".html", ".htm", ".xhtml"], ("html", "read_html")),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], ("code", "read_json")),
    **dict.fromkeys([".yaml", ".yml"], ("code", "read_yaml")),
    **dict.fromkeys([".xlsx", ".xlsm"], ("xlsx", "read_xlsx")),
    ".pptx": ("pptx", "read_pptx"),
    ".eml": ("mail", "read_mail"),
    ".docx": ("docx", "read_docx"),
    ".pdf": ("pdf", "read_pdf"),
    **dict.fromkeys(SOURCE_CODE.split(), ("code", "read_code")),
}
# Raise it when the same bytes come to give other text, so that the next upload of a known file reads it again.
EDITION = 1
MASK = "[secret]"
# A character under a combining stroke, and the invisible copies of ASCII.
UNSEEN_CHARACTERS = re.compile(".[\u0335\u0336]|[\U000e0000-\U000e007f]")
# What becomes of a key. What only may be a secret is masked, unless secrets are kept.
Secrets: TypeAlias = Literal["refuse", "mask", "keep"]


class Unreadable(Exception):
    """Its arguments are a reason and a cause."""


@dataclass
class File:
    name: str
    data: bytes
    max_unpacked_bytes: int
    secrets: Secrets = "refuse"
    # What its reader wants the user to know.
    notices: list[str] = field(default_factory=list)

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def left_out(self, what: str = "text that is hidden, deleted or struck out") -> None:
        self.notice(f"left out: {what}")

    def masked(self) -> str:
        self.notice(f"what looks like a password or token was replaced with {MASK}; allow_secrets keeps it")
        return MASK

    def check_unpacked(self, size: int) -> None:
        if size > self.max_unpacked_bytes:
            limit = f"{self.max_unpacked_bytes} bytes (limits.unpacked_document_bytes)"
            raise Unreadable("DOCUMENT_TOO_LARGE", f"it unpacks to more than {limit}")


def extension_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def replace_spans(text: str, spans: Iterable[tuple[int, int]], replacement: str = "") -> str:
    """Spans that overlap count as one."""
    kept, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            kept.append(text[position:start])
        position = max(position, end)
    return replacement.join([*kept, text[position:]])


def _fit_to_index(file: File, text: str) -> str:
    text, count = UNSEEN_CHARACTERS.subn("", clean(text))
    if count:
        file.left_out()
    prose = READERS[extension_of(file.name)][0] != "code"
    if file.secrets == "keep" or not (found := list(secrets_in(text, prose))):
        return text
    if file.secrets == "refuse" and (kind := next((secret.kind for secret in found if secret.kind), "")):
        raise Unreadable("SECRET_FOUND", f"it holds {kind}")
    return replace_spans(text, (secret[:2] for secret in found), file.masked())


def read(file: File) -> tuple[list[Hit], list[str]]:
    extension = extension_of(file.name)
    module, function = READERS[extension]
    reader: Callable[[File], Iterable[Section]] = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    try:
        sections = (
            Section(_fit_to_index(file, text), _fit_to_index(file, heading), page)
            for text, heading, page in (reader(file) if file.data else ())
        )
        chunks = list(chunks_of(sections))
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


def read_confined(file: File, seconds: int, memory_bytes: int) -> tuple[list[Hit], list[str]]:
    """For a child process. The alarm ends it even inside a C library, and even if its parent has died."""
    if sys.platform == "linux":
        ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = memory_bytes if ceiling == resource.RLIM_INFINITY else min(memory_bytes, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(seconds)
    try:
        return read(file)
    finally:
        signal.alarm(0)
