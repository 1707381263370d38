import ssl

import grpc
import httpx2
import pytest
from ruamel.yaml import YAML

from runyard.kit.errors import StartupError
from runyard.v1.tool_pb2 import ListToolsRequest
from tests.deploy.certificates import write_certificates
from tests.support.mesh import Stubs, refused
from tests.support.pages import blocks
from tests.support.servers import free_port

LIST_TOOLS = "/runyard.v1.ToolService/ListTools"


@pytest.fixture
def tls(tmp_path):
    return write_certificates(tmp_path / "ours")


@pytest.fixture
def foreign(tmp_path):
    return write_certificates(tmp_path / "theirs")


async def over_grpc(mesh, trusting, showing=None):
    identity = [showing[name].read_bytes() for name in ("key_file", "cert_file")] if showing else []
    credentials = grpc.ssl_channel_credentials(trusting["ca_file"].read_bytes(), *identity)
    async with grpc.aio.secure_channel(mesh.process.grpc_address, credentials) as channel:
        return await Stubs(channel, mesh.key).tool.ListTools(ListToolsRequest())


async def over_https(mesh, key, trusting, showing=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(trusting["ca_file"])
    if showing:
        context.load_cert_chain(showing["cert_file"], showing["key_file"])
    async with httpx2.AsyncClient(verify=context, headers={"authorization": f"Bearer {key}"}, timeout=60) as http:
        return await http.post(f"https://{mesh.process.http_address}{LIST_TOOLS}", json={})


async def test_tls_covers_both_ports(start_mesh, tls):
    mesh = await start_mesh("tool", "gateway", tls=tls)
    assert (await over_grpc(mesh, tls)).tools
    response = await over_https(mesh, mesh.key, tls)
    assert (response.status_code, "strict-transport-security" in response.headers) == (200, True)
    with refused("UNAVAILABLE"):
        await mesh.tool.ListTools(ListToolsRequest())


async def test_mutual_tls_admits_only_the_authoritys_certificates(start_mesh, tls, foreign):
    manual = YAML(typ="safe").load(blocks("identity.md", "yaml")[-1])["tls"]
    mutual = manual | {name: tls[name].with_name(manual[name]) for name in tls}
    mesh = await start_mesh("tool", "gateway", tls=mutual)
    assert (await over_grpc(mesh, tls, showing=tls)).tools
    assert (await over_https(mesh, mesh.key, tls, showing=tls)).status_code == 200
    assert (await over_https(mesh, "guess", tls, showing=tls)).status_code == 401
    for showing in (None, foreign):
        with refused("UNAVAILABLE"):
            await over_grpc(mesh, tls, showing)
        with pytest.raises((httpx2.TransportError, ssl.SSLError)):
            await over_https(mesh, mesh.key, tls, showing)


@pytest.mark.parametrize("form", ["localhost:{port}", "127.0.0.1:{idle},127.0.0.1:{port}"])
async def test_services_check_each_others_certificates(start_mesh, tls, foreign, form):
    tool = await start_mesh("tool", tls=tls | {"require_client_cert": True})
    peers = {"tool": form.format(port=tool.process.grpc_address.rpartition(":")[2], idle=free_port())}
    for shown, trusted, status in ((tls, tls, 200), (foreign, tls, 503), (tls, foreign, 503)):
        gateway = await start_mesh("gateway", tls=shown | {"ca_file": trusted["ca_file"]}, peers=peers)
        assert (await over_https(gateway, tool.key, shown)).status_code == status


@pytest.mark.parametrize("listener", ["grpc", "http"])
async def test_plaintext_beyond_loopback_must_be_asked_for(start_mesh, listener):
    with pytest.raises(StartupError, match=f"{listener}.listen.*tls.allow_plaintext"):
        await start_mesh("gateway", **{listener: {"listen": "0.0.0.0:0"}})


async def test_unusable_files_stop_the_start(start_mesh, tls, foreign):
    for changes, words in (
        ({"key_file": None}, "set together"),
        ({"ca_file": None, "require_client_cert": True}, "needs tls.ca_file"),
        ({"key_file": tls["key_file"].with_name("absent")}, "absent"),
        ({"key_file": foreign["key_file"]}, "TLS|tls"),
    ):
        with pytest.raises(StartupError, match=words):
            await start_mesh("gateway", tls=tls | changes)


@pytest.mark.parametrize("mutual", [False, True])
async def test_a_reload_renews_the_certificate_on_both_ports(start_mesh, tls, foreign, tmp_path, mutual):
    served = write_certificates(tmp_path / "served")
    showing = tls if mutual else None
    mesh = await start_mesh("tool", "gateway", tls=served | {"ca_file": tls["ca_file"], "require_client_cert": mutual})
    served["cert_file"].write_bytes(foreign["cert_file"].read_bytes())
    with pytest.raises(StartupError, match=r"tls\.key_file"):
        await mesh.process.reload(mesh.settings)
    assert (await over_grpc(mesh, served, showing)).tools
    assert (await over_https(mesh, mesh.key, served, showing)).status_code == 200

    served["key_file"].write_bytes(foreign["key_file"].read_bytes())
    await mesh.process.reload(mesh.settings)
    assert (await over_grpc(mesh, foreign, showing)).tools
    assert (await over_https(mesh, mesh.key, foreign, showing)).status_code == 200
    for stranger in (None, foreign) if mutual else ():
        with refused("UNAVAILABLE"):
            await over_grpc(mesh, foreign, stranger)
        with pytest.raises((httpx2.HTTPError, ssl.SSLError)):
            await over_https(mesh, mesh.key, foreign, stranger)
