"""One PDF page as a reader sees it. A PDF does not say that text is hidden or struck out; its drawing shows that."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from pypdfium2 import raw

from runyard.retrieval.formats import File

# In points: the thickest line through text, and the tallest bar over it.
MAX_STROKE, MAX_BAR = 3, 40
# A line strikes text out if it runs through the middle of it, and ends about where the text does.
MIDDLE, MIN_STRUCK_SHARE = (0.3, 0.65), 0.8
WHITE, BLACK = (255, 255, 255, 255), (0, 0, 0, 255)
UNSHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    def meets(self, other: "Box") -> bool:
        across = self.left <= other.right and other.left <= self.right
        return across and self.bottom <= other.top and other.bottom <= self.top

    def centre(self) -> "Box":
        x, y = (self.left + self.right) / 2, (self.bottom + self.top) / 2
        return Box(x, y, x, y)


def page_text(page: Any, file: File) -> str:
    characters, marks = page.get_textpage(), _Marks(page)
    if unseen := marks.unseen(characters):
        file.left_out()
        runs = (list(run) for gone, run in groupby(range(characters.count_chars()), unseen.__contains__) if not gone)
        text = "".join(characters.get_text_range(run[0], len(run)) for run in runs)
    else:
        text = characters.get_text_range()
    links = [f"[{' '.join(characters.get_text_bounded(*box).split())}]({target})" for box, target in marks.links]
    extras = [*marks.written, *_descriptions(page)]
    # A link's words may be among those that went.
    extras += [link for link in links if not unseen or link[1 : link.index("](")] in " ".join(text.split())]
    return "\n".join([text, *dict.fromkeys(extras)])


class _Marks:
    """What is drawn on a page besides its text."""

    def __init__(self, page: Any) -> None:
        self.links: list[tuple[Box, str]] = []
        # Filled-in fields, and text that was typed onto the page.
        self.written: list[str] = []
        # Objects are known by address. Text has its place in the order of drawing, and a cover that of its own.
        self._order: dict[int | None, int] = {}
        self._hidden: set[int | None] = set()
        self._strokes: list[Box] = []
        self._covers: list[tuple[Box, float]] = []
        self._read_drawing(page)
        for index in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, index)
            if not raw.FPDFAnnot_GetFlags(annotation) & UNSHOWN:
                self._read_annotation(page, annotation)
            raw.FPDFPage_CloseAnnot(annotation)

    def _read_drawing(self, page: Any) -> None:
        paper, backdrops, pictures = Box(*page.get_bbox()), [], []
        faint: dict[int | None, Box] = {}
        undrawn: dict[int | None, Box] = {}
        for order, each in enumerate(page.get_objects(max_depth=1)):
            box, fill = Box(*each.get_bounds()), _fill(each)
            if each.type == raw.FPDF_PAGEOBJ_TEXT:
                address, mode = _address(each.raw), raw.FPDFTextObj_GetTextRenderMode(each)
                self._order[address] = order
                if not box.meets(paper):
                    self._hidden.add(address)
                elif mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE or fill[3] == 0:
                    undrawn[address] = box
                elif mode == raw.FPDF_TEXTRENDERMODE_FILL and fill == WHITE:
                    faint[address] = box
            elif each.type != raw.FPDF_PAGEOBJ_PATH:
                pictures.append(box)
                backdrops.append(box)
            elif box.top - box.bottom <= MAX_STROKE:
                self._strokes.append(box)
            elif _is_filled(each) and fill != WHITE:
                backdrops.append(box)
                if fill == BLACK and box.top - box.bottom <= MAX_BAR and raw.FPDFPath_CountSegments(each) in (4, 5):
                    self._covers.append((box, order))
        self._hidden |= {address for address, box in faint.items() if not any(map(box.meets, backdrops))}
        # Over a scan, undrawn text is what OCR read in it.
        self._hidden |= {address for address, box in undrawn.items() if not any(map(box.meets, pictures))}

    def _read_annotation(self, page: Any, annotation: Any) -> None:
        kind, area = raw.FPDFAnnot_GetSubtype(annotation), raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, area)
        box = Box(area.left, min(area.bottom, area.top), area.right, max(area.bottom, area.top))
        if kind in (raw.FPDF_ANNOT_STRIKEOUT, raw.FPDF_ANNOT_REDACT):
            self._covers += [(line, float("inf")) for line in list(_lines(annotation)) or [box]]
        elif kind == raw.FPDF_ANNOT_LINK and (action := raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation))):
            if target := _string(raw.FPDFAction_GetURIPath, page.pdf, action, encoding="utf-8"):
                self.links.append((box, target))
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            self.written.append(_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
        elif kind == raw.FPDF_ANNOT_WIDGET and (value := _string(raw.FPDFAnnot_GetStringValue, annotation, b"V")):
            self.written.append(f"{_string(raw.FPDFAnnot_GetStringValue, annotation, b'T')}: {value}")

    def unseen(self, characters: Any) -> set[int]:
        """Characters by index. Most pages have no mark, and need no look at each."""
        if not (self._hidden or self._strokes or self._covers):
            return set()
        gone, lines = set(), defaultdict(list)
        for index in range(characters.count_chars()):
            if raw.FPDFText_IsGenerated(characters, index):
                continue
            address = _address(raw.FPDFText_GetTextObject(characters, index))
            box = Box(*characters.get_charbox(index, loose=True))
            drawn, centre = self._order.get(address, 1e9), box.centre()
            if address in self._hidden or any(later > drawn and cover.meets(centre) for cover, later in self._covers):
                gone.add(index)
            low, high = (box.bottom + share * (box.top - box.bottom) for share in MIDDLE)
            if high - low < MAX_BAR:
                for height in range(round(low), round(high) + 1):
                    lines[height].append((index, box, centre.left))
        for stroke in self._strokes:
            crossed = [each for each in lines[round(stroke.centre().top)] if stroke.left <= each[2] <= stroke.right]
            width = sum(box.right - box.left for _, box, _ in crossed)
            if stroke.right - stroke.left > MAX_STROKE and width >= MIN_STRUCK_SHARE * (stroke.right - stroke.left):
                gone.update(index for index, _, _ in crossed)
        return {index for index in gone if not chr(raw.FPDFText_GetUnicode(characters, index)).isspace()}


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value


def _fill(drawn: Any) -> tuple[int, ...]:
    channels = [ctypes.c_uint(1) for _ in "rgba"]
    raw.FPDFPageObj_GetFillColor(drawn, *channels)
    return tuple(channel.value for channel in channels)


def _is_filled(path: Any) -> bool:
    mode = ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path, mode, ctypes.c_int())
    return bool(mode.value != raw.FPDF_FILLMODE_NONE)


def _lines(annotation: Any) -> Iterator[Box]:
    for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad := raw.FS_QUADPOINTSF())
        xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
        yield Box(min(xs), min(ys), max(xs), max(ys))


def _string(getter: Callable[..., int], *arguments: object, encoding: str = "utf-16-le") -> str:
    """PDFium gives the size first, and then fills a buffer."""
    buffer = ctypes.create_string_buffer(getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, getter.argtypes[-2]), len(buffer))  # type: ignore[attr-defined]
    return buffer.raw.decode(encoding, "replace").rstrip("\0")


def _descriptions(page: Any) -> Iterator[str]:
    """The alt text of a tagged PDF's figures."""
    if not (tree := raw.FPDF_StructTree_GetForPage(page)):
        return
    pending = [raw.FPDF_StructTree_GetChildAtIndex(tree, n) for n in range(raw.FPDF_StructTree_CountChildren(tree))]
    for element in filter(None, pending):
        if alt := _string(raw.FPDF_StructElement_GetAltText, element):
            yield f"[image: {alt}]"
        children = range(raw.FPDF_StructElement_CountChildren(element))
        pending += [raw.FPDF_StructElement_GetChildAtIndex(element, n) for n in children]
    raw.FPDF_StructTree_Close(tree)
