import io
import json
import os
import signal
import time
import unicodedata
import zipfile

import pypdfium2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.kit.children import Child, ChildDied
from runyard.retrieval import formats
from runyard.retrieval.chunks import MAX_CHARACTERS, Section, chunks_of
from tests.retrieval.calls import ingest, listed, search
from tests.support.mesh import refused
from tests.support.servers import SHARED_DATA, needs_shared_data

DOCUMENTS = SHARED_DATA / "documents"
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def read(name, data):
    return formats.read(formats.File(name, data, 2**30))[0]


def plain(text):
    return " ".join(unicodedata.normalize("NFKC", text).split())


def docx(body):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>')
    return packed.getvalue()


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


@pytest.mark.parametrize(("encoding", "text"), [("koi8-r", "Возврат товара"), ("iso-8859-2", "w ciągu miesiąca")])
def test_html_is_read_in_the_encoding_that_it_declares(encoding, text):
    assert read("a.html", f'<meta charset="{encoding}"><p>{text}</p>'.encode(encoding))[0].text == text


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.html", "<table><tr><td rowspan=2>EU<td>A<td rowspan=2>9<tr><td>B<tr><td>US<td>C</table>", "| EU | B | 9 |"),
        ("a.html", "<p>10<sup>6</sup> cycles</p>", "10^6 cycles"),
        ("a.csv", 'item,size\n"big,1\nsmall,2\n', "\n| small | 2 |"),
    ],
)
def test_a_value_keeps_its_meaning(name, data, words):
    assert words in read(name, data.encode())[0].text


@needs_shared_data
async def test_real_documents_give_their_phrases_or_their_refusal(start_mesh):
    mesh = await start_mesh("retrieval", "router")
    expected = json.loads((DOCUMENTS / "expected.json").read_text())
    for name, outcome in expected.items():
        if "refusal" in outcome:
            with refused("INVALID_ARGUMENT", outcome["refusal"].upper(), name):
                await ingest(mesh, name, (DOCUMENTS / name).read_bytes())
        else:
            await ingest(mesh, name, (DOCUMENTS / name).read_bytes())
    for name, outcome in expected.items():
        for phrase in outcome.get("contains", ()):
            best = (await search(mesh, phrase))[0]
            assert best.document == name
            assert plain(phrase) in plain(best.text)


@needs_shared_data
def test_a_mixed_pdf_keeps_its_pages_and_names_those_with_no_text():
    mixed, saved = pypdfium2.PdfDocument.new(), io.BytesIO()
    for name in ("scan-image-only.pdf", "multilingual.pdf", "scan-image-only.pdf"):
        mixed.import_pages(pypdfium2.PdfDocument(DOCUMENTS / name))
    mixed.save(saved)
    [chunk], [notice] = formats.read(formats.File("a.pdf", saved.getvalue(), 2**30))
    assert chunk.page == 2
    assert "no text on page 1, 3" in notice


@pytest.mark.parametrize("line_end", ["\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["A.MD", "a.Txt", "a.csv", "a.HTML"])
def test_other_spellings_give_the_same_chunks(name, encoding, line_end):
    text = "# Café\n\nEl niño comió paella, por 15 €\n\n## Más\n\nDon’t stop, señor\n"
    assert read(name, text.replace("\n", line_end).encode(encoding)) == read(name.lower(), text.encode())


@pytest.mark.parametrize(
    "text",
    [
        'item,price,note\ntea,"1,50","hot; ""strong""\nand black"\nbun,2,\n',
        'item;price;note\ntea;1,50;"hot; ""strong""\nand black"\nbun;2;\n;;\n',
        'sep=\t\nitem\tprice\tnote\ntea\t1,50\t"hot; ""strong""\nand black"\nbun\t2\t',
        '"item"|"price"|"note"\n\n"tea"|"1,50"|"hot; ""strong""\nand black"\n"bun"|"2"|""\n',
    ],
)
def test_a_separator_leaves_no_trace(text):
    [chunk] = read("a.csv", text.encode())
    assert chunk.text == '| item | price | note |\n| tea | 1,50 | hot; "strong" and black |\n| bun | 2 |'


def test_a_long_table_is_cut_between_rows_and_keeps_its_column_names():
    chunks = read("a.csv", ("id,note\n" + "".join(f"{n},Fine. Really fine\n" for n in range(500))).encode())
    assert len(chunks) > 3
    assert {(chunk.heading, chunk.text[0], chunk.text[-1]) for chunk in chunks} == {("id | note", "|", "|")}


def test_chunks_follow_headings():
    text = "Intro\n\n# A\n## B\nb\n```\n# not a heading\n```\n### C\nc\n\nD\n-\nd\n# Empty"
    assert [(chunk.heading, chunk.text[:6]) for chunk in read("a.md", text.encode())] == [
        ("", "Intro"),
        ("A > B", "# A\n##"),
        ("A > B > C", "### C\n"),
        ("A > D", "D\n-\nd"),
        ("Empty", "# Empt"),
    ]


def test_accents_are_the_same_however_they_are_composed():
    assert read("a.md", "# Cafe\u0301".encode()) == read("a.md", "# Caf\u00e9".encode())


def test_front_matter_is_no_heading():
    assert read("a.md", b"---\n# Generated\nside-bar: 2\n---\nText")[0].heading == ""
    [chunk] = read("a.md", b"---\ntitle: Rates\n---\n# Rates\nLow")
    assert (chunk.heading, chunk.start) == ("Rates", 0)


def test_html_keeps_tables_and_whole_phrases():
    page = """<nav>Home</nav><script>track()</script><h2>Rates</h2><p>A <b>very</b>
        <a href="x">low</a> snake_case * 2</p><table><tr><td>Zone<td>Cost<tr><td>EU<td>4 &euro;</table>"""
    [chunk] = read("a.html", page.encode())
    assert (
        chunk.text == "## Rates\n\nA very low snake_case * 2 [low](x)\n\n| Zone | Cost |\n| --- | --- |\n| EU | 4 € |"
    )


def test_chinese_is_cut_at_its_own_stops_and_then_by_length():
    prose = list(chunks_of([Section("这是一个没有空格的很长的句子，它还在继续。" * 500)]))
    assert len(prose) > 5
    assert {chunk.text[-1] for chunk in prose} == {"。"}
    assert max(len(chunk.text) for chunk in chunks_of([Section("字" * 9000)])) <= MAX_CHARACTERS


@given(st.lists(st.tuples(st.text("ab .。\n|", min_size=1, max_size=9), st.integers(1, 700)), max_size=8))
def test_chunks_fit_and_hold_every_short_phrase(runs):
    text = "".join(piece * times for piece, times in runs).strip()
    chunks = list(chunks_of([Section(text)]))
    assert all(len(c.text) <= MAX_CHARACTERS and c.text == text[c.start : c.end] for c in chunks)
    for start in range(0, len(text), 13):
        if phrase := text[start : start + 100].strip():
            first = text.index(phrase, start)
            assert any(chunk.start <= first and first + len(phrase) <= chunk.end for chunk in chunks)


@given(st.sampled_from(sorted(formats.READERS)), st.binary(max_size=200) | st.text(max_size=200).map(str.encode))
def test_any_bytes_are_read_or_refused(extension, data):
    try:
        assert all(chunk.text for chunk in read(f"a{extension}", data))
    except formats.Unreadable as refusal:
        assert refusal.args[0] in ("CORRUPT_DOCUMENT", "EMPTY_DOCUMENT")


async def test_bad_files_are_refused_by_name_and_the_rest_go_in(start):
    mesh = await start(limits={"document_bytes": 100_000, "unpacked_document_bytes": 200_000})
    for name, data, *said in [
        ("photo.png", b"x", "UNSUPPORTED_FORMAT", ".pdf"),
        ("cut.pdf", b"%PDF-1.7\n1 0 obj", "CORRUPT_DOCUMENT"),
        ("cut.docx", docx(paragraph("x"))[:-30], "CORRUPT_DOCUMENT"),
        ("locked.docx", bytes.fromhex("d0cf11e0a1b11ae1") + bytes(500), "PASSWORD_PROTECTED"),
        ("deep.html", b"<b>" * 20_000 + b"x", "deep.html"),
        ("empty.pdf", b"", "EMPTY_DOCUMENT"),
        ("big.txt", b"x" * 100_001, "limits.document_bytes"),
        ("bomb.docx", docx(" " * 200_000), "limits.unpacked_document_bytes"),
    ]:
        with refused("INVALID_ARGUMENT", name, *said):
            await ingest(mesh, name, data)
    await ingest(mesh, "good.docx", docx(paragraph("fine")))
    await ingest(mesh, "just.txt", b"x" * 100_000)
    assert await listed(mesh) == ["good.docx", "just.txt"]


@pytest.mark.parametrize("parsing", [{"seconds": 1}, {"memory_bytes": 64 * 2**20}], ids=min)
async def test_a_parser_that_runs_away_harms_only_its_own_file(start, parsing):
    mesh = await start(parsing={"workers": 1, **parsing})
    with refused("INVALID_ARGUMENT", "PARSER_FAILED", "heavy.md", f"parsing.{min(parsing)}"):
        await ingest(mesh, "heavy.md", b"# x\n" * 3_000_000)
    assert (await ingest(mesh, "next.txt", "fine")).changed


async def test_a_child_that_crashes_is_replaced():
    child = Child()
    first = await child.call(os.getpid)
    with pytest.raises(ChildDied) as died:
        await child.call(os.kill, first, signal.SIGKILL)
    assert died.value.status == -signal.SIGKILL
    with pytest.raises(ValueError, match="non-negative"):
        await child.call(time.sleep, -1)
    assert await child.call(os.getpid) != first
    await child.stop()
