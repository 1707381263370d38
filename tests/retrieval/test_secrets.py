"""A secret is indexed only on request, and an erased user leaves nothing in the index's files."""

import json
import struct
from pathlib import Path

import pytest

from runyard.ext import Extension, Source, SourceDocument
from runyard.retrieval import formats
from runyard.retrieval.stores import Point, Query
from runyard.retrieval.stores.edge import EdgeStore
from runyard.v1.retrieval_pb2 import SyncSourceRequest
from tests.retrieval.calls import ingest, listed, search
from tests.support.mesh import refused

# Put together here, so that no scanner takes this file for a leak.
PRIVATE_KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\n" + "b3Bl" * 17 + "\n"
TOKEN = "ghp_" + "a1B2" * 9


def text(name, content, secrets="refuse"):
    return formats.read(formats.File(name, content.encode(), 2**30, secrets))[0][0].text


@pytest.mark.parametrize("secret", [PRIVATE_KEY, TOKEN, "AKIA" + "Q7" * 8, "sk-ant-" + "a1-" * 9, "ry_" + "x1" * 22])
@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html", "a.json", "a.csv", "a.py"])
def test_a_key_is_found_in_any_format(name, secret):
    content = json.dumps({"a": secret}) if name.endswith((".json", ".py")) else f"Use this: {secret}"
    with pytest.raises(formats.Unreadable, match="SECRET_FOUND"):
        text(name, content)
    assert "[secret]" in text(name, content, "mask")
    assert "[secret]" not in text(name, content, "keep")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.yaml", "db_password: swordfish\nport: 5432", "db_password: [secret]\nport: 5432"),
        ("a.py", 'API_KEY = "abcdef"', 'API_KEY = "[secret]"'),
        ("a.txt", "AWS_SECRET_ACCESS_KEY=wJal/r7Xu+tn is ours", "AWS_SECRET_ACCESS_KEY=[secret] is ours"),
        ("a.md", "postgres://app:hunter@db/shop", "postgres://app:[secret]@db/shop"),
        ("a.md", "Such as AKIA" + "IOSFODNN7EXAMPLE.", "Such as [secret]."),
        ("a.csv", "user,password\nann,tea", "| user | password |\n| ann | [secret] |"),
        ("a.yaml", "kind: Secret\ndata:\n  a: dGVh\n", "kind: Secret\ndata:\n[secret]"),
    ],
)
def test_what_may_be_a_secret_is_masked(name, content, expected):
    assert text(name, content) == expected


@pytest.mark.parametrize(
    "content",
    [
        "Password: at least 12 characters. Wifi password: guest2026",
        "A key starts with -----BEGIN RSA PRIVATE KEY----- and then its text.",
        'api_key: "${OPENAI_API_KEY}"\nmax_tokens: 4096\ntoken = read_token2(path)\nkey = os.environ["API_KEY"]',
    ],
)
def test_talk_of_secrets_is_kept(content):
    assert text("a.md", content) == content


async def test_every_road_needs_to_be_asked(start):
    async def pages(tenant):
        yield SourceDocument("page.md", TOKEN)

    mesh = await start(extensions=[Extension("wiki", sources=[Source("wiki", pages)])])
    for name, content in [("keys/id_rsa", "x"), (".env", "A=1"), ("Credentials.JSON", "{}"), ("notes", PRIVATE_KEY)]:
        with refused("INVALID_ARGUMENT", "SECRET_FOUND", name, "allow_secrets"):
            await ingest(mesh, name, content)
    for allowed, reason in [(False, "SECRET_FOUND"), (True, "")]:
        request = SyncSourceRequest(source="wiki", collection="docs", allow_secrets=allowed)
        assert [step.error.reason async for step in mesh.retrieval.SyncSource(request)] == [reason]
    assert await listed(mesh) == ["page.md"]

    assert "[secret]" in (await ingest(mesh, "wifi.txt", "WIFI_PASSWORD=guest2026")).notices[0]
    assert (await ingest(mesh, "wifi.txt", "WIFI_PASSWORD=guest2026", allow_secrets=True)).changed
    assert (await search(mesh, "Wifi password"))[0].text == "WIFI_PASSWORD=guest2026"
    await ingest(mesh, "plain.txt", "Nothing to hide")
    assert not (await ingest(mesh, "plain.txt", "Nothing to hide", allow_secrets=True)).changed


def stored(folder, traces):
    """Most of each file is a hole."""
    found = set()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            start = file.read(2**20)
        found |= {trace for trace in traces if trace in start}
    return found


async def test_removed_vectors_are_wiped_and_the_rest_survive_a_crash_in_the_swap(tmp_path):
    store, gone = EdgeStore(tmp_path / "vectors"), [0.28, 0.96]
    traces = {struct.pack("<2f", *gone), b"revision-of-ann"}
    await store.create("index", 2)
    await store.add("index", [Point(f"{n:032x}", "c", "kept", ["t"], [1.0, 0.0], {n: 1.0}) for n in range(1, 1100)])
    await store.add("index", [Point("f" * 32, "c", "revision-of-ann", [], gone, {7: 1.0})])
    await store.remove("index", ["revision-of-ann"])
    await store.close()
    assert stored(tmp_path, traces) == traces
    (tmp_path / "vectors/index").rename(tmp_path / "vectors/index.old")
    assert await store.exists("index")
    await store.wipe_removed("index")
    assert not stored(tmp_path, traces)
    dense, keyword = await store.search("index", Query(["c"], gone, [7], 2000, ["t"]))
    assert (len(dense), list(keyword)) == (1099, [f"{7:032x}"])
    await store.close()
