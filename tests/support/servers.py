"""Real servers from `make tools`."""

import itertools
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import redis

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.exists(), reason="the outside test data is absent")
_PORTS = iter(random.SystemRandom().sample(range(10_000, 32_000), 5000))


def tool(name):
    """The path of a program from `make tools`. Without it a test is skipped, except in CI."""
    path = ROOT / ".tools" / "bin" / name
    if not path.exists():
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{name} is missing: run `make tools`")
    return str(path.resolve())


def free_port():
    """Below the range that outgoing connections use, so that it stays free while its server restarts."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def wait_for_port(port, process, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and process.poll() is None:
        try:
            socket.create_connection(("127.0.0.1", port), timeout=1).close()
            return
        except OSError:
            time.sleep(0.05)
    raise RuntimeError(f"{process.args} did not listen on port {port}")


def unprivileged(*command):
    """PostgreSQL and PgBouncer refuse to run as root. The capability lets `nobody` reach a private checkout."""
    drop_root = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    drop_root += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [*(drop_root if os.geteuid() == 0 else []), *command]


def psql(url, script):
    command = [tool("psql"), "-qAtv", "ON_ERROR_STOP=1", url]
    return subprocess.run(command, input=script, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def pg_dump(url, *options):
    return subprocess.check_output([tool("pg_dump"), "--no-owner", *options, url], text=True)


class Postgres:
    def __init__(self, durable=False):
        self.port = free_port()
        self._options = f"-h 127.0.0.1 -p {self.port} -k '' -N 300" + ("" if durable else " -F")
        self._numbers, self._scratch = itertools.count(), ""

    def _run(self, program, *arguments):
        command = unprivileged(tool(program), *arguments)
        return subprocess.run(command, check=True, capture_output=True, text=True, cwd=self.folder).stdout

    def __enter__(self):
        tool("initdb")
        self.folder = Path(tempfile.mkdtemp(prefix="runyard-postgres-"))
        if os.geteuid() == 0:
            shutil.chown(self.folder, "nobody")
        self._run("initdb", "-D", "data", "-A", "trust", "-U", "runyard", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def start(self):
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", self._options, "start")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "-D", "data", "-m", mode, "stop")

    def promote(self):
        """Comes back as a promoted standby does, on a new timeline."""
        self.stop()
        (self.folder / "data" / "standby.signal").touch()
        if os.geteuid() == 0:
            shutil.chown(self.folder / "data" / "standby.signal", "nobody")
        self.start()
        self._run("pg_ctl", "-D", "data", "promote")

    @property
    def pid(self):
        return int((self.folder / "data" / "postmaster.pid").read_text().split()[0])

    def url(self, database):
        return f"postgresql://runyard@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self._run("psql", self.url("postgres"), "-c", f"CREATE DATABASE {name}")
        return self.url(name)

    def scratch_database(self):
        """It replaces the last one, which is far quicker to delete before it has reached the disk."""
        if self._scratch:
            self._run("psql", self.url("postgres"), "-c", f"DROP DATABASE IF EXISTS {self._scratch} (FORCE)")
        url = self.new_database()
        self._scratch = url.rpartition("/")[2]
        return url

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.folder)


class PgBouncer:
    """In transaction mode, and otherwise as it comes, but for the `settings` given."""

    def __init__(self, postgres_port, settings=""):
        self._settings = settings
        self.port, self._postgres_port = free_port(), postgres_port

    def url(self, direct_url):
        return f"postgresql://runyard@127.0.0.1:{self.port}/{direct_url.rpartition('/')[2]}"

    def __enter__(self):
        program = tool("pgbouncer")
        self._folder = tempfile.TemporaryDirectory(prefix="runyard-pgbouncer-")
        config = Path(self._folder.name, "pgbouncer.ini")
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres_port} user=runyard\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\n{self._settings}\n"
        )
        self.process = subprocess.Popen(unprivileged(program, "-q", config))
        wait_for_port(self.port, self.process)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


class Redis:
    def __init__(self, *options):
        self._options = options
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def start(self):
        command = [tool("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen([*command, *self._options], stdout=subprocess.DEVNULL)
        wait_for_port(self.port, self.process)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def flush(self):
        with redis.Redis(port=self.port) as client:
            client.flushall()

    def __exit__(self, *_):
        self.stop()


@contextmanager
def redis_cluster():
    """Three nodes in cluster mode, with a third of the slots each."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        nodes, clients, links = [], [], [free_port() for _ in range(3)]
        for number, link in enumerate(links):
            options = ["--cluster-enabled", "yes", "--cluster-port", str(link), "--dir", folder]
            nodes.append(stack.enter_context(Redis(*options, "--cluster-config-file", f"{number}.conf")))
            clients.append(stack.enter_context(redis.Redis(port=nodes[-1].port)))
            clients[-1].execute_command("CLUSTER", "ADDSLOTSRANGE", number * 16384 // 3, (number + 1) * 16384 // 3 - 1)
            for node, other in zip(nodes[:-1], links, strict=False):
                clients[-1].execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, other)
        deadline = time.monotonic() + 60
        while not all("cluster_state:ok" in str(client.execute_command("CLUSTER", "INFO")) for client in clients):
            assert time.monotonic() < deadline, "the cluster did not form"
            time.sleep(0.1)
        yield nodes
