"""In every format, the text is what a reader sees and takes as current."""

import base64
import io
import zipfile
from datetime import date
from email.message import EmailMessage

import openpyxl
import pptx
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from runyard.retrieval import formats

WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def read(name, data, limit=2**30):
    return formats.read(formats.File(name, data.encode() if isinstance(data, str) else data, limit))


def text(name, data):
    return "\n\n".join(chunk.text for chunk in read(name, data)[0])


def saved(document):
    document.save(data := io.BytesIO())
    return data.getvalue()


def zipped(parts):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return data.getvalue()


OLD_PRICES = [
    *(f"<{tag}>49</{tag}>" for tag in ("del", "s", "STRIKE", "script")),
    "<!-- 49 -->",
    "<span hidden><span>4</span>9</span>",
    *(
        f'<span style="{style}">49</span>'
        for style in (
            "text-decoration: red line-through",
            "DISPLAY : none !important; display: inline",
            "visibility:hidden",
            "opacity:0",
            "font-size:0px",
            "color:#fff;background:white",
            "position:absolute;left:-9999px",
        )
    ),
]


@pytest.mark.parametrize("old", OLD_PRICES)
@pytest.mark.parametrize("name", ["a.html", "a.md"])
def test_an_old_price_is_gone(name, old):
    assert text(name, f"Now ${old}29") == "Now $29"


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.html", "<style>p .was{text-decoration:line-through}</style><p>$<b class=was>49</b><ins>29</ins>", "$29"),
        ("a.html", "<style>#a{display:block} p{display:none} @media print{b{display:none}}</style><p id=a><b>1", "1"),
        ("a.html", "<style>}{ @import 'x.css'; ::: {</style><link rel=stylesheet href=x.css><p>fine", "fine"),
        ("a.html", "<body style='opacity:0'><div style='font-size:0'>no<p style='font-size:9px'>yes", "yes"),
        ("a.html", "<div style='background:navy'><p style='color:white'>yes", "yes"),
        ("a.html", "<table><tr><td>a<td>b<tr><td><s>1</s><td>2</table>", "| a | b |\n| --- | --- |\n|  | 2 |"),
        ("a.html", "<p>See <a href='https://x.test/f'>the form</a>.", "See [the form](https://x.test/f)."),
        ("a.html", "<p>Use <a href=/f>this</a> form <a href=#top>now</a>", "Use this form now [this](/f)"),
        ("a.html", "<img alt='A red bike' src='data:x'><img alt=''>", "[image: A red bike]"),
        (
            "a.md",
            "$~~49~~29, `~~code~~`, ~~ or ~~\n\n```\n<!-- x -->\n```",
            "$29, `~~code~~`, ~~ or ~~\n\n```\n<!-- x -->\n```",
        ),
        ("a.md", "<div hidden>\n\n# Old\n\n</div>\n\n[//]: # (draft)\nNew <s> ~~a\n\nb~~", "New <s> ~~a\n\nb~~"),
        ("a.txt", "$4\u03369\u033629\U000e0041", "$29"),
        ("a.json", '{"a": [{"b": "caf\\u00e9", "c": 1.50}], "d": null}', "a[0].b: café\na[0].c: 1.50\nd: null"),
        ("a.jsonl", '{"a": 1}\n{"a": true}\n', "a: 1\n\na: true"),
        ("a.json", '{"a": 1, // why\n}', '{"a": 1, // why\n}'),
        ("a.yaml", 'a: &x "caf\\xE9" # why\nb: *x', 'a: &x "café" # why\nb: *x'),
        ("a.py", "# not a heading\nx = ~~y", "# not a heading\nx = ~~y"),
    ],
)
def test_text_formats(name, data, expected):
    assert text(name, data) == expected


def run(words, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{words}</w:t></w:r>'


def test_word():
    looks = ["<w:strike/>", "<w:dstrike/>", "<w:vanish/>", '<w:rStyle w:val="B"/>', '<w:color w:val="FFFFFF"/>']
    body = (
        run("$")
        + "".join(run("49", look) for look in looks)
        + f"<w:del>{run('49')}</w:del><w:moveFrom>{run('49')}</w:moveFrom><w:ins>{run('2')}</w:ins>"
        + run("9", '<w:rStyle w:val="B"/><w:vanish w:val="0"/>')
        + f"""<w:fldSimple w:instr='HYPERLINK "https://x.test"'>{run(" here")}</w:fldSimple>"""
    )
    styles = """<w:style w:type="character" w:styleId="A"><w:rPr><w:vanish/></w:rPr></w:style>
        <w:style w:type="character" w:styleId="B"><w:basedOn w:val="A"/></w:style>"""
    parts = {
        "word/document.xml": f"<w:document {WORD}><w:body><w:p>{body}</w:p></w:body></w:document>",
        "word/styles.xml": f"<w:styles {WORD}>{styles}</w:styles>",
        "word/header1.xml": f"<w:hdr {WORD}><w:p>{run('Valid until May')}</w:p></w:hdr>",
    }
    [chunk], [notice] = read("a.docx", zipped(parts))
    assert chunk.text == "$29 here (https://x.test)\n\nValid until May"
    assert "hidden, deleted or struck out" in notice


def test_a_word_picture_gives_its_alt_text():
    base = "http://schemas.openxmlformats.org"
    shape = f"""<inline xmlns="{base}/drawingml/2006/wordprocessingDrawing"><docPr descr="A red bike"/>
        <graphic xmlns="{base}/drawingml/2006/main"><graphicData><p:pic xmlns:p="{base}/drawingml/2006/picture">
        <p:blipFill><blip xmlns:r="{base}/officeDocument/2006/relationships" r:embed="p"/></p:blipFill>
        </p:pic></graphicData></graphic></inline>"""
    parts = {
        "word/document.xml": f"<w:document {WORD}><w:body><w:p><w:r>{shape}</w:r></w:p></w:body></w:document>",
        "word/_rels/document.xml.rels": """<Relationships
            xmlns="http://schemas.openxmlformats.org/package/2006/relationships">
            <Relationship Id="p" Type="image" Target="p.png"/></Relationships>""",
    }
    assert text("a.docx", zipped(parts)) == "[image: A red bike]"


def pdf(drawing, annotations=""):
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Courier>>>>>>"
    stream = f"BT /F 10 Tf 100 700 Td (Now 49 29) Tj ET {drawing}"
    return f"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj 2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R{font}/Annots[{annotations}]>>endobj
4 0 obj<</Length {len(stream)}>>stream\n{stream}\nendstream endobj trailer<</Root 1 0 R>>"""


@pytest.mark.parametrize(
    ("drawing", "annotations", "expected"),
    [
        ("0.5 w 124 703 m 136 703 l S", "", "Now 29"),
        ("124 697 12 12 re f", "", "Now 29"),
        ("", "<</Subtype/StrikeOut/Rect[124 697 136 709]>>", "Now 29"),
        ("0.5 w 124 698.5 m 136 698.5 l S", "", "Now 49 29"),
        ("0.5 w 0 703 m 600 703 l S", "", "Now 49 29"),
        *((f"{how} BT /F 10 Tf 100 600 Td (no) Tj ET", "", "Now 49 29") for how in ("3 Tr", "1 g", "1 0 0 1 900 0 cm")),
        ("90 590 50 30 re f 1 g BT /F 10 Tf 100 600 Td (yes) Tj ET", "", "Now 49 29 yes"),
        (
            "",
            "<</Subtype/Link/Rect[100 697 118 709]/A<</S/URI/URI(https://x.test)>>>>",
            "Now 49 29 [Now](https://x.test)",
        ),
        ("", "<</Subtype/Widget/FT/Tx/Rect[0 0 9 9]/T(Name)/V(Ann)>>", "Now 49 29 Name: Ann"),
    ],
)
def test_pdf(drawing, annotations, expected):
    assert text("a.pdf", pdf(drawing, annotations)).split() == expected.split()


def test_a_workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Prices"
    sheet.append(["item", "cost", "margin", "price", "since"])
    sheet.append(["tea", 1, 0.125, CellRichText(TextBlock(InlineFont(strike=True), "49"), "29"), date(2026, 3, 1)])
    sheet.append(["withdrawn", 1, 1, 1])
    sheet.append([7, 1, 49, 1234.5, "=A1"])
    sheet.column_dimensions["B"].hidden = sheet.row_dimensions[3].hidden = True
    sheet["C4"].font, sheet["A2"].hyperlink = Font(strike=True), "https://x.test"
    sheet["C2"].number_format, sheet["A4"].number_format, sheet["D4"].number_format = "0.0%", "000", '"$"#,##0.00_)'
    sheet["A5"], sheet["A5"].font = "unseen", Font(color="FFFFFF")
    book.create_sheet("Old").append(["withdrawn"])
    book["Old"].sheet_state = "veryHidden"
    book.create_sheet("Far")["XFD1048576"] = "corner"
    (prices, far), notices = read("a.xlsx", saved(book))
    assert prices.heading == "Prices > item | margin | price | since"
    assert prices.text.splitlines()[1:] == [
        "| [tea](https://x.test) | 12.5% | 29 | 2026-03-01 |",
        "| 007 |  | $1,234.50 |",
    ]
    assert (far.heading, far.text) == ("Far", "| corner |")
    assert all(what in " ".join(notices) for what in ("hidden sheets", "hidden rows", "struck", "no saved result"))


def test_what_would_unfold_past_the_limit_is_refused():
    book = openpyxl.Workbook()
    book.active.merged_cells.add("A1:XFD1048576")
    wide = '{"' + "k" * 5000 + '": [' + "1," * 5000 + "1]}"
    for name, data in [("a.xlsx", saved(book)), ("a.json", wide), ("a.pptx", zipped({"a": " " * 2**21}))]:
        with pytest.raises(formats.Unreadable, match="DOCUMENT_TOO_LARGE"):
            read(name, data, limit=2**20)


def test_a_deck():
    deck = pptx.Presentation()
    hidden, shown = (deck.slides.add_slide(deck.slide_layouts[1]) for _ in range(2))
    hidden.shapes.title.text, shown.shapes.title.text = "Withdrawn", "Prices"
    hidden.element.set("show", "0")
    paragraph = shown.placeholders[1].text_frame.paragraphs[0]
    for words in ("$", "49", "29"):
        paragraph.add_run().text = words
    paragraph.runs[1].font._element.set("strike", "sngStrike")
    paragraph.runs[2].hyperlink.address = "https://x.test"
    shown.shapes.add_textbox(-900, 0, 100, 100).text = "Off the slide"
    picture = shown.shapes.add_picture(io.BytesIO(base64.b64decode(PIXEL)), 0, 5_000_000)
    picture.element.find(".//{*}cNvPr").set("descr", "A red bike")
    table = shown.shapes.add_table(1, 2, 0, 6_000_000, 100, 100).table
    table.cell(0, 0).text, table.cell(0, 1).text = "EU", "4"
    shown.notes_slide.notes_text_frame.text = "Smile"
    [chunk], _ = read("a.pptx", saved(deck))
    assert (chunk.heading, chunk.page) == ("Prices", 2)
    expected = ["Prices", "$29 [29](https://x.test)", "[image: A red bike]", "| EU | 4 |", "Speaker notes: Smile"]
    assert chunk.text.split("\n\n") == expected


def test_an_email():
    mail = EmailMessage()
    mail["Subject"], mail["From"], mail["X-Spam"] = "Café prices", "ann@x.test", "no"
    mail.set_content("$4929")
    mail.add_alternative("<p style='display:none'>Preview</p><p>€<s>49</s>29", subtype="html", cte="base64")
    mail.add_attachment(b"x", maintype="application", subtype="pdf", filename="list.pdf")
    [chunk], notices = read("a.eml", bytes(mail))
    assert chunk.heading == "Café prices"
    assert chunk.text == "Subject: Café prices\nFrom: ann@x.test\n\n€29\n\n[attachment: list.pdf]"
    assert "attachments" in notices[-1]


@pytest.mark.parametrize(
    ("table", "heading", "notice"),
    [
        ("Price list\nitem,price\ntea,2\n", "item | price", "title"),
        ("Exported,2026-03-01\nitem,price\ntea,2\n", "item | price", "title"),
        ("Prices,,\nBy,Ann,\n,,\nitem,size,price\ntea,S,2\n", "item | size | price", "title"),
        (",Q1,,Q2,\nitem,n,sum,n,sum\ntea,1,2,3,4\n", "item | Q1 n | Q1 sum | Q2 n | Q2 sum", "two rows"),
        ("item,Sales,Sales\n,2025 H1,2025 H2\ntea,1,2\n", "item | Sales 2025 H1 | Sales 2025 H2", "two rows"),
        ("item,price\n,EUR\ntea,2\n", "item | price EUR", "two rows"),
        ("item,price\nName,EUR\ntea,2\n", "item | price", "second header row"),
        ("item,price\ntea,n/a\nbun,2\n", "item | price", ""),
        ("item,2026-01-01\ntea,1\nbun,2\n", "item | 2026-01-01", ""),
        (",name,city\na,ann,Oslo\nb,bob,Rome\n", " | name | city", ""),
    ],
)
def test_a_table_is_headed_by_its_column_names(table, heading, notice):
    [chunk], notices = read("a.csv", table)
    assert chunk.heading == heading
    assert [notice in each for each in notices] == [True] * bool(notice)
