"""PowerPoint decks: a section for each slide that is shown, under its title."""

import io
from collections.abc import Iterator
from typing import Any

from lxml import etree
from pptx import Presentation
from pptx.oxml import parse_xml
from pptx.oxml.ns import qn
from pptx.shapes.group import GroupShape

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.office import open_archive


def read_pptx(file: File) -> Iterator[Section]:
    open_archive(file).close()
    deck, size = Presentation(io.BytesIO(file.data)), 0
    for number, slide in enumerate(deck.slides, 1):
        if slide.element.get("show") in ("0", "false"):
            file.left_out("hidden slides")
            continue
        reader, title = _Slide(slide.part, file), slide.shapes.title
        shapes = [shape for shape in slide.shapes if reader.shows(shape, deck)]
        shapes.sort(key=lambda shape: (shape != title, shape.top or 0, shape.left or 0))
        blocks = [block for shape in shapes for block in reader.blocks(shape)]
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_placeholder) is not None:
            spoken = _Slide(slide.notes_slide.part, file).text(notes.element)
            blocks.append(spoken and f"Speaker notes: {spoken}")
        heading = " ".join(reader.text(title.element).split()) if title in shapes and title else ""
        text = "\n\n".join(filter(None, blocks))
        # Many slides can be the same part.
        size += len(text)
        file.check_unpacked(size)
        yield Section(text, heading or f"Slide {number}", number)


class _Slide:
    def __init__(self, part: Any, file: File) -> None:
        self._part, self._file = part, file

    def shows(self, shape: Any, deck: Any = None) -> bool:
        """Within a group, positions are the group's own, so there is no deck to measure against."""
        hidden = shape.element.find(".//{*}cNvPr").get("hidden") in ("1", "true")
        if deck and deck.slide_width and None not in (shape.left, shape.top, shape.width, shape.height):
            hidden |= not (-shape.width <= shape.left < deck.slide_width)
            hidden |= not (-shape.height <= shape.top < deck.slide_height)
        if hidden:
            self._file.left_out()
        return not hidden

    def blocks(self, shape: Any) -> Iterator[str]:
        if isinstance(shape, GroupShape):
            for inner in filter(self.shows, shape.shapes):
                yield from self.blocks(inner)
        elif getattr(shape, "has_table", False):
            yield "\n".join(map(_row, self._table(shape.element)))
        elif getattr(shape, "has_chart", False):
            yield self.text(shape.chart.element)
            for plot in shape.chart.plots:
                series = [[each.name, *map(_figure, each.values)] for each in plot.series]
                yield "\n".join(map(_row, [["", *plot.categories], *series]))
        elif (diagram := shape.element.find(".//{*}relIds")) is not None:
            yield self.text(parse_xml(self._part.related_part(diagram.get(qn("r:dm"))).blob))
        else:
            yield self.text(shape.element)
        properties = shape.element.find(".//{*}cNvPr")
        if alt := properties.get("descr"):
            yield f"[image: {alt}]"
        yield self._target(properties)

    def _table(self, element: Any) -> Iterator[list[str]]:
        above: list[str] = []
        for row in element.iter("{*}tr"):
            cells = enumerate(row.findall("{*}tc"))
            above = [above[n] if cell.get("vMerge") and n < len(above) else self.text(cell) for n, cell in cells]
            yield above

    def text(self, element: Any) -> str:
        return "\n".join(filter(None, map(self._paragraph, element.iter(qn("a:p")))))

    def _paragraph(self, paragraph: Any) -> str:
        words, links = "", ""
        for run in paragraph:
            text = "\n" if etree.QName(run).localname == "br" else run.findtext("{*}t", "")
            if (look := run.find("{*}rPr")) is not None:
                if look.get("strike", "noStrike") != "noStrike":
                    self._file.left_out()
                    continue
                if (target := self._target(look)) not in ("", text):
                    links += f" [{text}]({target})"
                if look.get("baseline", "0")[0] not in "0-":
                    text = f"^{text}"
            words += text
        return words.strip() + links

    def _target(self, properties: Any) -> str:
        link = properties.find("{*}hlinkClick")
        relation = None if link is None else self._part.rels.get(link.get(qn("r:id")))
        return str(relation.target_ref) if relation and relation.is_external else ""


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.15g}"


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(' '.join(cell.split()) for cell in cells)} |"
