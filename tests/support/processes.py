"""`runyard serve` as a real process that a test can kill, freeze and restart."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runyard.kit.folder import ROOT_KEY_FILE
from runyard.kit.rpc.transport import LOCAL_OPTIONS
from tests.support.mesh import Stubs
from tests.support.servers import free_port

RUNYARD = [sys.executable, "-m", "runyard.cli"]
QUICK_RECONNECT = [
    ("grpc.initial_reconnect_backoff_ms", 50),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),
]


class Server:
    """Usage: `async with Server(tmp_path, "router", **settings) as server`.

    Its ports are chosen at once and kept across restarts, so `address` can go into others' `peers` before it
    starts. Servers in one folder share `folder/data`.
    """

    def __init__(self, folder, *services, env=None, **settings):
        settings["grpc"] = {"listen": f"127.0.0.1:{free_port()}", **settings.get("grpc", {})}
        settings["http"] = {"listen": f"127.0.0.1:{free_port()}", **settings.get("http", {})}
        self.settings = {"data_dir": Path(folder) / "data", "drain_seconds": 2, **settings}
        self.services, self.env = services, env or {}
        self.address, self.http = settings["grpc"]["listen"], f"http://{settings['http']['listen']}"
        name = f"{'-'.join(services) or 'mesh'}-{self.address.rpartition(':')[2]}"
        self.config, self.log_file = Path(folder) / f"{name}.yaml", Path(folder) / f"{name}.log"
        self.channel = grpc.aio.insecure_channel(self.address, [*LOCAL_OPTIONS, *QUICK_RECONNECT])
        self.process = None

    @property
    def root_key(self):
        configured = self.settings.get("auth", {}).get("admin_key")
        return configured or (Path(self.settings["data_dir"]) / ROOT_KEY_FILE).read_text().strip()

    @property
    def stubs(self):
        """Calls with the root key."""
        return Stubs(self.channel, self.root_key)

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    def spawn(self):
        """Starts it with `settings` as they are now, and does not wait."""
        self.config.write_text(json.dumps(self.settings, default=str))
        command = [*RUNYARD, "serve", *self.services, "--config", self.config]
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | self.env
            )

    async def healthy(self, seconds=90):
        health = health_pb2_grpc.HealthStub(self.channel)
        async with asyncio.timeout(seconds):
            while True:
                assert self.alive, f"the server exited with {self.process.returncode}:\n{self.log}"
                with suppress(grpc.aio.AioRpcError):
                    reply = await health.Check(health_pb2.HealthCheckRequest(), timeout=2)
                    if reply.status == reply.SERVING:
                        return self
                await asyncio.sleep(0.05)

    async def start(self):
        self.spawn()
        return await self.healthy()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def terminate(self):
        """SIGTERM. Gives the exit code once it has drained."""
        self.process.terminate()
        return await asyncio.to_thread(self.process.wait, 120)

    async def restart(self):
        """Kills it, if it still runs, and starts it again."""
        self.kill()
        return await self.start()

    async def close(self):
        if self.process:
            self.kill()
        await self.channel.close()

    async def __aenter__(self):
        try:
            return await self.start()
        except BaseException:
            await self.close()
            raise

    async def __aexit__(self, *_):
        await self.close()
