"""HTML, as Markdown that keeps headings, lists and tables, and drops the inline markup that would split a phrase."""

import re
import warnings
from collections import deque

import css_inline
from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from markdownify import MarkdownConverter

from runyard.kit.html_unseen import drop_unseen

NOT_CONTENT = ["script", "style", "template", "nav", "svg", "noscript", "iframe", "datalist"]
INLINE = ["a", "b", "strong", "i", "em", "s", "del", "code", "kbd", "samp", "img", "video"]
HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
BLOCKS = ["p", "li", "td", "th", "dd", "dt", "div", "blockquote", "figcaption", "section", "body", *HEADINGS]
MAX_REPEATED_CHARACTERS = 200

warnings.simplefilter("ignore", UnusualUsageWarning)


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


def _spell_out_links(page: Tag) -> None:
    """A target inside a sentence would split its phrases, so it follows the paragraph, under the link's words."""
    for link in page("a", href=True):
        target, words = str(link["href"]).strip(), " ".join(link.get_text().split())
        if not words or target in ("", words) or target.lower().startswith(("#", "javascript:", "data:")):
            continue
        block = link.find_parent(BLOCKS) or page
        if block.name in HEADINGS:
            block.insert_after(f"[{words}]({target})")
        elif link.parent is block and not (link.next_sibling and link.next_sibling.get_text().strip(" .\n")):
            link.insert(0, "[")
            link.append(f"]({target})")
        else:
            block.append(f" [{words[:MAX_REPEATED_CHARACTERS]}]({target})")


def visible_text(html: str) -> tuple[str, bool]:
    """What a reader takes as current, and whether any text was dropped as hidden or struck out."""
    if re.search("<style", html, re.IGNORECASE):
        html = css_inline.inline(html, load_remote_stylesheets=False, keep_link_tags=True)
    page = BeautifulSoup(html, "lxml")
    for element in page(NOT_CONTENT):
        element.decompose()
    dropped = drop_unseen(page)
    for image in page("img", alt=True):
        if alt := str(image["alt"]).strip():
            image.name, image.string = "span", f" [image: {alt}] "
    for box in page("input", type=["checkbox", "radio"]):
        box.name, box.string = "span", "[x] " if box.has_attr("checked") else "[ ] "
    _spell_out_links(page)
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
    return converter.convert_soup(page), dropped
