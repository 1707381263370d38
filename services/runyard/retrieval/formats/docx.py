"""Word documents, as they read with every tracked change accepted."""

import html
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import mammoth
from lxml import etree

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.html import markdown_of
from runyard.retrieval.formats.office import open_archive
from runyard.retrieval.formats.text import sections_of

TEXT_PART = re.compile(r"word/(document|footnotes|endnotes|(?P<margin>header|footer))\d*\.xml")
UNSEEN = ("vanish", "strike", "dstrike")
_XML = etree.XMLParser(resolve_entities=False, huge_tree=True)


def read_docx(file: File) -> Iterator[Section]:
    current, margins = io.BytesIO(), []
    with open_archive(file) as archive, zipfile.ZipFile(current, "w") as copy:
        styles = _styles(archive)
        for name in dict.fromkeys(archive.namelist()):
            data = archive.read(name)
            if part := TEXT_PART.fullmatch(name):
                root = etree.fromstring(data, _XML)
                _keep_current(root, styles, file)
                data = etree.tostring(root)
                if part["margin"]:
                    margins += ["".join(t.text or "" for t in p.iter("{*}t")).strip() for p in root.iter("{*}p")]
            copy.writestr(name, data)
    converted = mammoth.convert_to_html(
        current,
        style_map="p.Title => h1:fresh",
        include_embedded_style_map=False,
        convert_image=lambda image: [mammoth.html.element("img", {"alt": image.alt_text or ""})],
    )
    # A bare page number says nothing.
    repeated = "".join(f"<p>{html.escape(line)}</p>" for line in dict.fromkeys(margins) if not line.isdecimal())
    return sections_of(markdown_of(converted.value + repeated, file))


def _attribute(element: Any, name: str = "val") -> str:
    return "" if element is None else str(element.get(f"{{{etree.QName(element).namespace}}}{name}", ""))


def _styles(archive: zipfile.ZipFile) -> dict[str, Any]:
    if "word/styles.xml" not in archive.namelist():
        return {}
    root = etree.fromstring(archive.read("word/styles.xml"), _XML)
    return {_attribute(style, "styleId"): style for style in root.iter("{*}style")}


def _formatting(run: Any, paragraph: Any, styles: dict[str, Any]) -> list[Any]:
    """The run, then each style that applies to it, nearest first."""
    layers = [run]
    for reference in (run.find("{*}rPr/{*}rStyle"), paragraph.find("{*}pPr/{*}pStyle")):
        while (style := styles.get(_attribute(reference))) is not None and style not in layers:
            layers.append(style)
            reference = style.find("{*}basedOn")
    return layers


def _unseen(run: Any, paragraph: Any, styles: dict[str, Any]) -> bool:
    layers = _formatting(run, paragraph, styles)
    for name in UNSEEN:
        setting = next((found for layer in layers if (found := layer.find(f"{{*}}rPr/{{*}}{name}")) is not None), None)
        if setting is not None and _attribute(setting) not in ("0", "false", "off"):
            return True
    # White on white. In a table or a text box, the background comes from elsewhere.
    return (
        _attribute(run.find("{*}rPr/{*}color")).upper() == "FFFFFF"
        and paragraph.getparent().tag.endswith("}body")
        and paragraph.getroottree().find("{*}background") is None
        and all(next(layer.iter("{*}shd", "{*}highlight"), None) is None for layer in [paragraph, *layers])
    )


def _keep_current(root: Any, styles: dict[str, Any], file: File) -> None:
    for run in list(root.iter("{*}r")):
        paragraph = next(run.iterancestors("{*}p"), run)
        if next(run.iterancestors("{*}del", "{*}moveFrom"), None) is not None or _unseen(run, paragraph, styles):
            file.left_out()
            # The marks around a field must stay paired.
            run[:] = run.findall("{*}fldChar")
    # mammoth skips these wrappers, with the text in them.
    for field in root.iter("{*}fldSimple"):
        if target := re.search(r'HYPERLINK\s+"([^"]+)"', _attribute(field, "instr")):
            namespace = f"{{{etree.QName(field).namespace}}}"
            etree.SubElement(etree.SubElement(field, f"{namespace}r"), f"{namespace}t").text = f" ({target[1]})"
    etree.strip_tags(root, "{*}fldSimple", "{*}customXml")
