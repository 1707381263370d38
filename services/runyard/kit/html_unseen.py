"""Which parts of an HTML page a reader does not see, or sees struck out."""

import re
from typing import NamedTuple

import tinycss2
from bs4.element import NavigableString, Tag
from tinycss2.color3 import parse_color

STRUCK = ("del", "s", "strike")
_ZERO = re.compile(r"[0.]+[a-z%]*")
_FAR_AWAY = re.compile(r"-\d{3,}[\d.]*[a-z]+")
_RELATIVE_SIZE = re.compile(r"[\d.]+(em|%)|inherit|")


class Look(NamedTuple):
    """What an element hands down to those within it. A colour is None where it is not known."""

    struck: bool = False
    invisible: bool = False
    tiny: bool = False
    colour: object = None
    background: object = None

    @property
    def unseen(self) -> bool:
        blends_in = self.colour is not None and self.colour in (self.background, parse_color("transparent"))
        return self.struck or self.invisible or self.tiny or blends_in


def hides_content(element: Tag) -> bool:
    style = _style(element)
    return _removed(element, style) or _look(element, style, Look()).unseen


def drop_unseen(page: Tag) -> bool:
    """Whether any text went. A struck cell stays, empty, so that the rest of its row does not shift."""
    # Behind the text of a page with pictures or outside styles there may be anything.
    paper = None if page.find(["link", "img", "video"]) else parse_color("white")
    pending, dropped = [(page, Look(background=paper))], False
    while pending:
        parent, look = pending.pop()
        # From the end and by index, because a search for each among its siblings would take quadratic time.
        for index, child in reversed(list(enumerate(parent.contents))):
            if isinstance(child, Tag):
                style = _style(child)
                if not (_removed(child, style) or (child.name == "img" and (look.struck or look.invisible))):
                    pending.append((child, _look(child, style, look)))
                    continue
            elif not (type(child) is NavigableString and look.unseen):
                continue
            dropped |= bool(child.get_text().strip())
            child.extract(index)
    return dropped


def _style(element: Tag) -> dict[str, str]:
    if not (text := element.get("style")):
        return {}
    declarations = [each for each in tinycss2.parse_blocks_contents(str(text), True) if each.type == "declaration"]
    declarations.sort(key=lambda each: each.important)
    return {each.lower_name: tinycss2.serialize(each.value).strip().lower() for each in declarations}


def _removed(element: Tag, style: dict[str, str]) -> bool:
    if element.name in ("html", "body"):  # Hidden only until a script has loaded.
        return False

    def zero(*names: str) -> bool:
        return any(_ZERO.fullmatch(style.get(name, "")) for name in names)

    closed = element.has_attr("hidden") or (element.name == "dialog" and not element.has_attr("open"))
    return (
        style.get("display", "none" if closed and element.get("hidden") != "until-found" else "") == "none"
        or (zero("opacity") and "animation" not in style)
        or (style.get("overflow") == "hidden" and zero("height", "max-height", "width", "max-width"))
        or (style.get("position") in ("absolute", "fixed") and any(map(_FAR_AWAY.fullmatch, _offsets(style))))
        or bool(_FAR_AWAY.fullmatch(style.get("text-indent", "")))
    )


def _offsets(style: dict[str, str]) -> list[str]:
    return [style.get(side, "") for side in ("left", "top", "right")]


def _look(element: Tag, style: dict[str, str], outer: Look) -> Look:
    decoration = style.get("text-decoration", "") + style.get("text-decoration-line", "")
    visibility, size = style.get("visibility", "inherit"), style.get("font-size", "")
    colour = style.get("color") or element.get("color")
    painted = style.get("background-image") or style.get("background") or style.get("background-color")
    background = painted or element.get("background") or element.get("bgcolor")
    return Look(
        struck=outer.struck or element.name in STRUCK or "line-through" in decoration,
        invisible=element.name not in ("html", "body")
        and (outer.invisible if visibility == "inherit" else visibility in ("hidden", "collapse")),
        tiny=bool(_ZERO.fullmatch(size) or (outer.tiny and _RELATIVE_SIZE.fullmatch(size))),
        colour=_colour(str(colour)) if colour else outer.colour,
        background=_colour(str(background)) if background else outer.background,
    )


def _colour(text: str) -> object:
    return None if text == "currentcolor" else parse_color(text)
