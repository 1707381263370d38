"""Providers behind the proxy that the environment names."""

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
