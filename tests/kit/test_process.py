import socket

import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runyard.kit.errors import StartupError


async def test_a_started_process_is_healthy_and_keeps_its_root_key_private(start_mesh):
    mesh = await start_mesh()
    reply = await health_pb2_grpc.HealthStub(mesh.channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    async with httpx2.AsyncClient() as http:
        assert (await http.get(f"{mesh.http}/metrics")).status_code == 200
    key_file = mesh.settings.data_dir / "root.key"
    assert (key_file.read_text().strip(), key_file.stat().st_mode & 0o777) == (mesh.key, 0o600)


@pytest.mark.parametrize("listener", ["grpc", "http"])
async def test_a_port_in_use_is_named(start_mesh, listener):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(StartupError, match=rf"{address} \({listener}.listen\).*in use"):
            await start_mesh(**{listener: {"listen": address}})
