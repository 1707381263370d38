"""Plain text, and the sections of Markdown."""

import re
from collections.abc import Iterator
from itertools import pairwise

import chardet
from markdown_it import MarkdownIt

from runyard.kit.text_files import read_as
from runyard.retrieval.chunks import MAX_HEADING, Section
from runyard.retrieval.formats import File, Unreadable

# Unicode, and what Windows saves as "ANSI" around the world. Rarer ones would only be wrong guesses.
USUAL_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp932", "euc-jp", "cp949", "gb18030", "big5", "cp874"),
    *(f"cp{page}" for page in range(1250, 1257)),
)
# Headings are blocks, so inline markup need not be parsed.
BLOCKS = MarkdownIt("commonmark").disable("inline")
FRONT_MATTER = re.compile(r"---\n(?:#.*\n)*+[\w-]+:(?s:.*?)\n---\n")


def decode(file: File, among: tuple[str, ...] | None = USUAL_ENCODINGS) -> str:
    encoding = chardet.detect(file.data, max_bytes=len(file.data), include_encodings=among)["encoding"] or "utf-8"
    if not (encoding.lower().startswith("utf") or file.data.isascii()):
        file.notice(f"it is not Unicode, and was read as {encoding}; if letters look wrong, save it as UTF-8")
    try:
        return read_as(file.data, encoding)
    except UnicodeError:
        raise Unreadable("CORRUPT_DOCUMENT", "it is binary or corrupt, not text; save it as UTF-8") from None


def read_text(file: File) -> list[Section]:
    return [Section(decode(file))]


def sections_of(markdown: str) -> Iterator[Section]:
    """Each section starts with its own heading. A heading with nothing under it joins the next section."""
    lines = markdown.split("\n")
    titles: dict[int, str] = {}
    # Front matter would pass for an underlined heading.
    start, body = 0, found[0].count("\n") if (found := FRONT_MATTER.match(markdown)) else 0
    for token, content in pairwise(BLOCKS.parse("\n" * body + "\n".join(lines[body:]))):
        if token.type == "heading_open" and token.level == 0 and token.map:
            if any(line.strip() for line in lines[body : token.map[0]]):
                yield Section("\n".join(lines[start : token.map[0]]), " > ".join(titles.values()))
                start = token.map[0]
            depth, body = int(token.tag[1]), token.map[1]
            titles = {above: title for above, title in titles.items() if above < depth} | {
                depth: content.content[:MAX_HEADING]
            }
    yield Section("\n".join(lines[start:]), " > ".join(titles.values()))
