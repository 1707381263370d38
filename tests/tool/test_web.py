"""Every address that is fetched here is this test's own server on loopback."""

import gzip
from ipaddress import ip_address
from urllib.parse import parse_qs, urlsplit

import pytest

from runyard.tool.builtin import web_fetch
from runyard.tool.http_client import decoded
from runyard.v1.message_pb2 import APPROVER_OWNER, EFFECT_READ
from tests.support.endpoint import Reply
from tests.support.mesh import refused
from tests.tool.calling import call, definitions, error, result

HTML = {"content-type": "text/html"}
LOOPBACK = {"allowed_networks": ["127.0.0.1/32"]}
PAGE = """<html><head><meta charset="windows-1252"><title>Café</title><style>p {}</style></head><body>
<nav>Menu</nav><h1>Prices</h1><script>alert(1)</script><p>Tea is 3 €. <a href="/more">More</a></p></body></html>"""


@pytest.fixture
def lookups(monkeypatch):
    """Stands in for DNS, and lists the names that were asked for."""
    asked = []

    async def resolve(host):
        asked.append(host)
        if host == "nowhere.test":
            raise OSError
        known = {"inner.test": ["127.0.0.2"], "mixed.test": ["127.0.0.1", "127.0.0.2"]}
        return [ip_address(address) for address in known.get(host, ["127.0.0.1"])]

    monkeypatch.setattr(web_fetch, "resolve", resolve)
    return asked


def moved(location):
    return Reply(status=302, headers={"location": location})


def test_which_addresses_are_public():
    private = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.168.0.1 192.0.0.200 224.0.0.1"
    private += " :: ::1 fe80::1 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1"
    assert [text for text in private.split() if web_fetch.is_public(ip_address(text))] == []
    assert all(web_fetch.is_public(ip_address(text)) for text in ("11.0.0.1", "2600::1", "64:ff9b::b00:1"))


async def test_private_addresses_are_refused_by_default(start_mesh, endpoint):
    peer = (await start_mesh("tool")).peer()
    for host in ("127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]"):
        assert "private" in await error(peer, "web_fetch", {"url": f"http://{host}:{endpoint.port}/"})
    for url in ("", "http://", "http://[", "ftp://127.0.0.1", f"http://site.test\\@127.0.0.1:{endpoint.port}/"):
        assert "http:// or https://" in await error(peer, "web_fetch", {"url": url})
    assert not endpoint.received


async def test_a_page_becomes_text(start_mesh, endpoint, lookups):
    mesh = await start_mesh("tool", tools={"web_fetch": LOOPBACK})
    peer, site = mesh.peer(), f"site.test:{endpoint.port}"

    async def fetch(*script, expect=result):
        endpoint.script = list(script)
        return await expect(peer, "web_fetch", {"url": f"http://{site}/a?b=1"})

    endpoint.script = [moved("/prices"), Reply(PAGE.encode("cp1252"), headers=HTML)]
    page = await call(peer, "web_fetch", {"url": f"http://{site}/old"})
    assert page.result == f"Café\n\n# Prices\n\nTea is 3 €. [More](http://{site}/more)"
    assert [(source.document, source.heading) for source in page.sources] == [(f"http://{site}/old", "Café")]
    # One look-up for each hop, and no real DNS knows this name: the connection went to the address that was checked.
    assert lookups == ["site.test"] * 2
    assert [(each.headers["host"], each.path) for each in endpoint.received] == [(site, "/old"), (site, "/prices")]

    assert "deep" in await fetch(Reply("<div>" * 5000 + "deep", headers=HTML))
    assert "was cut" in await fetch(Reply(gzip.compress(b"x" * 20_000_000), headers={"content-encoding": "gzip"}))
    assert "HTTP 404" in await fetch(Reply(status=404), expect=error)
    assert "image/png" in await fetch(Reply(headers={"content-type": "image/png"}), expect=error)
    assert "more than 5" in await fetch(*[moved("/loop")] * 6, expect=error)
    assert "cannot be found" in await fetch(moved("http://nowhere.test/"), expect=error)
    for host in ("inner.test", "mixed.test"):
        assert "private" in await fetch(moved(f"http://{host}:{endpoint.port}/"), expect=error)
    assert "private" in await error(mesh.peer(tenant="other"), "web_fetch", {"url": f"http://{site}/"})


async def test_a_trusted_host_cannot_pass_a_request_on(start_mesh, endpoint, lookups):
    mesh = await start_mesh("tool", tools={"web_fetch": {**LOOPBACK, "trusted_hosts": ["Docs.test"]}})
    tool = (await definitions(mesh))["web_fetch"]
    assert (tool.effect, tool.approval, tool.url_argument) == (EFFECT_READ, APPROVER_OWNER, "url")
    assert tool.trusted_hosts == ["docs.test"]
    endpoint.script = [moved(f"http://other.test:{endpoint.port}/?secret")]
    assert "another host" in await error(mesh.peer(), "web_fetch", {"url": f"http://docs.test:{endpoint.port}/"})
    assert lookups == ["docs.test"]


@pytest.mark.parametrize("engine", ["brave", "searxng"])
async def test_search(start_mesh, endpoint, engine):
    mesh = await start_mesh("tool", tools={"web_search": {"engine": engine, "url": endpoint.url, "api_key": "key"}})
    snippet = "description" if engine == "brave" else "content"
    results = [
        {"title": "Script", "url": "javascript:alert(1)"},
        {"title": "Tea &amp; more", "url": "https://tea.test/?a=1&copy=2", snippet: "<strong>Tea</strong> \ud800"},
        {"title": "Third", "url": "https://third.test/"},
    ]
    endpoint.script = [{"web": {"results": results}} if engine == "brave" else {"results": results}]
    found = await call(mesh, "web_search", {"query": "tea & cake", "limit": 1})
    assert found.result == "Tea & more\nhttps://tea.test/?a=1&copy=2\nTea \ufffd"
    assert [source.document for source in found.sources] == ["https://tea.test/?a=1&copy=2"]
    asked = urlsplit(endpoint.received[0].path)
    assert (asked.path, parse_qs(asked.query), endpoint.received[0].headers.get("x-subscription-token")) == {
        "brave": ("/res/v1/web/search", {"q": ["tea & cake"], "count": ["1"]}, "key"),
        "searxng": ("/search", {"q": ["tea & cake"], "format": ["json"]}, None),
    }[engine]

    endpoint.script = [{}, "[1]", Reply(status=429)]
    assert await result(mesh, "web_search", {"query": "x"}) == "Nothing was found."
    assert "not a list of results" in await error(mesh, "web_search", {"query": "x"})
    assert "429" in await error(mesh, "web_search", {"query": "x"})
    with refused("NOT_FOUND", "tools.web_search"):
        await definitions(mesh.peer(tenant="other"), "web_search")


@pytest.mark.parametrize(
    ("encoding", "declared"), [("utf-16", None), ("utf-8-sig", "latin-1"), ("cp1252", "iso-8859-1"), ("utf-8", "junk")]
)
def test_a_body_is_decoded_as_a_browser_would(encoding, declared):
    assert decoded("Café, 3 €".encode(encoding), declared) == "Café, 3 €"
