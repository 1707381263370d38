import json

from runyard.cli.addresses import advertised
from tests.support.processes import Server


async def test_a_server_is_found_while_it_lives_and_drains_on_sigterm(tmp_path):
    async with Server(tmp_path, "router") as server:
        server.kill()
        assert advertised(tmp_path / "data") == {}
        await server.start()
        assert await server.terminate() == 0
        lines = [json.loads(line) for line in server.log.splitlines()]
        assert [line["message"] for line in lines[-3:]] == ["serving", "draining", "stopped"]
        assert lines[-3]["grpc"] == server.address
