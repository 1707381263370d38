import asyncio
import resource
import socket
import sys

import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runyard.kit.errors import StartupError
from tests.support.mesh import eventually, refused
from tests.support.processes import Server
from tests.support.servers import psql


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


async def is_ready(process):
    reply = await health_pb2_grpc.HealthStub(process.channel).Check(health_pb2.HealthCheckRequest())
    async with httpx2.AsyncClient() as http:
        return {reply.status == reply.SERVING, (await http.get(f"{process.http}/readyz")).status_code == 200}


async def becomes_ready(process, wanted):
    async def check():
        return await is_ready(process) == {wanted}

    await eventually(check)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit a running process's files")
async def test_a_process_whose_files_cannot_grow_is_not_ready_until_they_can(tmp_path):
    async with Server(tmp_path, "orchestrator") as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, limits[1]))
        with refused("UNAVAILABLE"):
            await server.stubs.user("ann")
        await becomes_ready(server, False)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        await becomes_ready(server, True)
        await server.stubs.user("ann")


async def test_a_process_is_not_ready_while_postgres_has_no_room(start_mesh, cluster, monkeypatch):
    monkeypatch.setattr("runyard.mesh.process.CHECK_SECONDS", 0.05)
    mesh = await start_mesh("orchestrator", **cluster)
    fill = "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
    for table in ("api_keys", "write_probes"):
        fill += f"CREATE TRIGGER no_room BEFORE INSERT ON {table} EXECUTE FUNCTION no_room();"
    psql(cluster["database_url"], fill)
    with refused("UNAVAILABLE"):
        await mesh.user("ann")
    await becomes_ready(mesh, False)
    psql(cluster["database_url"], "DROP FUNCTION no_room CASCADE")
    await becomes_ready(mesh, True)


async def test_an_idle_http_connection_is_kept_longer_than_a_load_balancer_keeps_it(start_mesh, monkeypatch):
    mesh, loop, delays = await start_mesh("gateway"), asyncio.get_running_loop(), []
    call_later = loop.call_later

    def watched(delay, callback, *arguments, **options):
        delays.extend([delay] if "keep_alive" in getattr(callback, "__name__", "") else [])
        return call_later(delay, callback, *arguments, **options)

    monkeypatch.setattr(loop, "call_later", watched)
    await is_ready(mesh)
    assert min(delays) > 60
