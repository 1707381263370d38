"""Markdown as it is written, less what its rendering hides or strikes out."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File, replace_spans
from runyard.retrieval.formats.text import BLOCKS, decode, sections_of

_MAY_HIDE = re.compile(r"~~|<[!a-zA-Z]|\{/\*|\]: *(?:#|<>)")
_WITHIN_PARAGRAPH = r"(?:(?!\n[ \t]*\n).)"
# Code and escapes come first, since nothing within them is markup.
_MARKUP = re.compile(
    rf"""\\. | (?P<ticks>`++) (?:{_WITHIN_PARAGRAPH}{{1,1000}}? (?P=ticks))?
    | (?P<unseen>
        (?<!~) ~~ (?![\s~]) (?:(?!~~){_WITHIN_PARAGRAPH})++ (?<!\s) ~~
      | <!-- (?:(?!<!--|-->).)*+ -->
      | \{{/\* (?:(?!\{{/\*|\*/\}}).)*+ \*/\}}
      | ^\[[^\]\n]{{1,40}}\]: [ ]* (?:\#|<>) [ ] [^\n]*
    )
    | < (?P<closing>/?) (?P<tag>[a-zA-Z]\w*+) (?P<attributes>[^<>]*+) >""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


def read_markdown(file: File) -> Iterator[Section]:
    text = decode(file)
    if _MAY_HIDE.search(text) and (unseen := list(_unseen(text))):
        file.left_out()
        text = replace_spans(text, unseen)
    return sections_of(text)


def _prose(text: str) -> Iterator[tuple[int, int]]:
    """The spans between blocks of code."""
    starts, position = [0, *accumulate(len(line) + 1 for line in text.split("\n"))], 0
    for token in BLOCKS.parse(text):
        if token.type in ("fence", "code_block") and token.map:
            yield position, starts[token.map[0]]
            position = starts[token.map[1]]
    yield position, len(text)


def _unseen(text: str) -> Iterator[tuple[int, int]]:
    opened: defaultdict[str, list[re.Match[str]]] = defaultdict(list)
    for span in _prose(text):
        for found in _MARKUP.finditer(text, *span):
            if found["unseen"]:
                yield found.span()
            elif found["tag"] and not found["closing"]:
                opened[found["tag"].lower()].append(found)
            elif found["tag"] and (stack := opened[found["tag"].lower()]) and _hides(opening := stack.pop()):
                yield opening.start(), found.end()


def _hides(opening: re.Match[str]) -> bool:
    from bs4 import BeautifulSoup

    from runyard.kit.html_unseen import hides_content

    element = BeautifulSoup(opening[0], "html.parser").find()
    return element is not None and (element.name in ("script", "style", "template") or hides_content(element))
