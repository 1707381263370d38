"""What the benchmarks stand on: the scripted provider, the stores, Runyard's processes, and meters for them all."""

import asyncio
import functools
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil

from bench.cost.load import INSTRUCTIONS, drive
from runyard.mesh import SERVICES
from runyard.v1 import run_pb2
from tests.support import servers
from tests.support.mesh import Stubs
from tests.support.processes import Server
from tests.support.runs import apply

WORK = servers.ROOT / ".bench"
# Work that trails a run, such as a batched write or an export of spans, belongs to that run.
SETTLE_SECONDS = 0.25
USERS = 10


def family(pids):
    parents = [psutil.Process(pid) for pid in pids]
    return [process for parent in parents for process in (parent, *parent.children(recursive=True))]


def cpu_ms(pids):
    """utime + stime of these processes and all their children, living or exited."""
    total = 0
    for process in family(pids):
        with suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            # Linux's CPU clock of a process, as in clock_getcpuclockid(3). /proc rounds the same sum to 10 ms.
            total += time.clock_gettime(~process.pid << 3 | 2) + times.children_user + times.children_system
    return total * 1000


def rss_mib(pids):
    return sum(process.memory_info().rss for process in family(pids)) / 2**20


@contextmanager
def spawned(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Rig(ExitStack):
    """One provider for a whole invocation, and one PostgreSQL and one Redis, each started on first use."""

    def __enter__(self):
        for name in [name for name in os.environ if name.startswith(("RUNYARD_", "OTEL_", "OPENAI_"))]:
            del os.environ[name]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        WORK.mkdir(exist_ok=True)
        # Not in /tmp, which may be memory, where a sync is free.
        self._folder = self.enter_context(tempfile.TemporaryDirectory(dir=WORK, prefix="run-"))
        port = servers.free_port()
        provider = spawned(sys.executable, "-m", "bench.cost.provider", str(port), cwd=servers.ROOT)
        servers.wait_for_port(port, self.enter_context(provider))
        self.provider = f"http://127.0.0.1:{port}"
        return self

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    @functools.cached_property
    def postgres(self):
        return self.enter_context(servers.Postgres(durable=True))

    @functools.cached_property
    def redis(self):
        return self.enter_context(servers.Redis())


class Contender:
    """A started contender. `stream(text)` yields the pieces of one run's answer."""

    def __init__(self, pids, stores=(), start_seconds=None, stream=None):
        self.pids, self.stores, self.start_seconds = pids, stores, start_seconds
        if stream:
            self.drive = functools.partial(drive, stream)

    async def cost(self, text, **load):
        """Milliseconds of CPU for each run: in the contender's own processes, and in its stores."""
        own, stores = cpu_ms(self.pids), cpu_ms(self.stores)
        runs = len(await self.drive(text=text, **load))
        await asyncio.sleep(SETTLE_SECONDS)
        return (cpu_ms(self.pids) - own) / runs, (cpu_ms(self.stores) - stores) / runs


class Runyard(Contender):
    """Members take turns to call it, so that none meets the limit on one user's new runs."""

    def __init__(self, server, users, pids, stores, start_seconds):
        super().__init__(pids, stores, start_seconds, self.stream)
        self.server, self.users, self._calls = server, users, 0

    def next_user(self):
        self._calls += 1
        return self.users[self._calls % len(self.users)]

    async def stream(self, text, user=None, agent="bench", **request):
        request = run_pb2.CreateRunRequest(agent=agent, input=text, **request)
        async for event in (user or self.next_user()).orchestrator.StreamRun(request):
            yield event.text_delta.text
        assert event.run_finished.run.state == run_pb2.RUN_STATE_SUCCEEDED, event


@asynccontextmanager
async def runyard(rig, cluster=False, env=None, **settings):
    """`runyard serve` with default settings, or each service as a process of its own on PostgreSQL and Redis."""
    scripted = {"api": "openai-chat", "base_url": f"{rig.provider}/v1", "api_key": "none"}
    settings["providers"] = {"scripted": scripted, **settings.get("providers", {})}
    settings["models"] = {"default": "scripted/scripted"}
    folder, stores = rig.new_folder(), []
    if cluster:
        rig.redis.flush()
        stores = [rig.postgres.pid, rig.redis.process.pid]
        settings |= {"database_url": rig.postgres.new_database(), "redis_url": rig.redis.url, "peers": {}}
        settings["auth"] = {"admin_key": "bench-root-key", "mesh_secret": "bench-mesh-secret"}
        processes = {name: Server(folder, name, env=env, **settings) for name in SERVICES}
        settings["peers"] |= {name: server.address for name, server in processes.items() if name != "gateway"}
    else:
        processes = {"orchestrator": Server(folder, env=env, **settings)}
    try:
        started = time.perf_counter()
        for server in processes.values():
            server.spawn()
        for server in processes.values():
            # Or the channel's backoff would be timed too.
            await asyncio.to_thread(servers.wait_for_port, int(server.address.rpartition(":")[2]), server.process, 180)
            await server.healthy()
        start_seconds, front = time.perf_counter() - started, processes["orchestrator"]
        await apply(front.stubs, name="bench", instructions=INSTRUCTIONS, tools=["calculator"])
        users = [await front.stubs.user(f"user-{number}") for number in range(USERS)]
        for user in users:
            user.memory = Stubs(processes.get("memory", front).channel, user.key).memory
        yield Runyard(front, users, [server.process.pid for server in processes.values()], stores, start_seconds)
    finally:
        for server in processes.values():
            await server.close()
