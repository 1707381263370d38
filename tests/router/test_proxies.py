"""Providers behind the proxy that the environment names."""

import pytest
from yarl import URL

from runyard.router.providers.direct import proxy_for
from tests.router.calls import generate
from tests.support.servers import free_port


async def test_a_provider_is_reached_through_the_environments_proxy(start_mesh, rig, monkeypatch):
    server = rig[1]
    address = f"127.0.0.1:{free_port()}"  # Nothing listens there.
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "example.com")
    mesh = await start_mesh("router", providers={"far": {"api": "openai-chat", "base_url": f"http://{address}/v1"}})

    assert (await generate(mesh, "far/m")).text == "ok"
    assert server.received[0].headers["host"] == address


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("https://api.example.com", "", True),
        ("http://api.example.com", "", False),
        ("https://api.example.com", "other.org, .example.com", False),
        ("https://10.1.2.3:8000", "10.0.0.0/8", False),
        ("https://11.1.2.3:8000", "10.0.0.0/8", True),
        ("https://[::1]:8000", "::1", False),
        ("https://api.example.com", "*", False),
    ],
)
def test_no_proxy_takes_names_and_networks(monkeypatch, url, no_proxy, proxied):
    for name, value in {"https_proxy": "proxy:3128", "http_proxy": "", "all_proxy": "", "no_proxy": no_proxy}.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(URL(url)) == ("http://proxy:3128" if proxied else None)
