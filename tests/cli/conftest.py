import asyncio
import io
import json
import os
import pty
import re
import subprocess
from contextlib import AsyncExitStack, ExitStack, closing, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass

import pytest

from runyard.cli.main import main
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually, running_mesh
from tests.support.processes import RUNYARD
from tests.support.provider import ScriptedProvider


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@dataclass
class World:
    provider: ScriptedProvider
    endpoint: ToolEndpoint
    settings: dict


@pytest.fixture(scope="package")
async def outside():
    """A scripted model, embeddings, and a `refund` tool that needs approval."""
    async with AsyncExitStack() as stack:
        provider, embeddings, endpoint = [
            await stack.enter_async_context(kind()) for kind in (ScriptedProvider, ScriptedEmbeddings, ToolEndpoint)
        ]
        settings = provider.settings | embeddings.settings(providers=provider.settings["providers"])
        yield World(provider, endpoint, settings | {"tools": {"http": [endpoint.tool("refund")]}})


@pytest.fixture
def world(outside):
    outside.provider.script, outside.endpoint.script = lambda body: "Hello.", []
    outside.provider.received.clear()
    outside.endpoint.received.clear()
    return outside


@pytest.fixture(scope="package")
async def mesh(outside, tmp_path_factory):
    async with running_mesh(data_dir=tmp_path_factory.mktemp("data"), **outside.settings) as running:
        yield running


@pytest.fixture
def offline_cli(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder. `expect` is its exit code."""
    monkeypatch.chdir(tmp_path)

    def invoke(arguments):
        out, err = io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main(arguments)
        return Result(ended.value.code, out.getvalue(), err.getvalue())

    async def run(*arguments, expect=0, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        result = await asyncio.to_thread(invoke, list(map(str, arguments)))
        assert result.code == expect, result
        return result

    return run


@pytest.fixture
def cli(offline_cli, mesh, world, monkeypatch):
    """The same, against the shared mesh."""
    monkeypatch.setenv("RUNYARD_SERVER", mesh.process.grpc_address)
    monkeypatch.setenv("RUNYARD_API_KEY", mesh.key)
    return offline_cli


class Command:
    """A real `runyard` process in a folder. On a `terminal`, `expect` reads the screen and `type` answers."""

    def __init__(self, folder, arguments, terminal, program):
        self._keyboard, screen = pty.openpty() if terminal else os.pipe()
        keys = screen if terminal else subprocess.DEVNULL
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)], cwd=folder, stdin=keys, stdout=screen, stderr=screen
        )
        os.close(screen)
        os.set_blocking(self._keyboard, False)
        self._said, self._read_to = b"", 0

    @property
    def said(self):
        with suppress(OSError):
            while data := os.read(self._keyboard, 2**16):
                self._said += data
        return self._said.decode(errors="replace")

    async def expect(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.compile(pattern).search(self.said, self._read_to)
            assert match or not ended, self.said
            return match

        match = await eventually(found, 120)
        self._read_to = match.end()
        return match

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    async def ended(self, code=0):
        await eventually(lambda: self.said is not None and self.process.poll() is not None, 500)
        assert self.process.returncode == code and "Traceback" not in self.said, self.said
        return self.said

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)


@pytest.fixture
def spawn(tmp_path, world):
    """Starts real processes in a folder whose runyard.yaml names the scripted model."""
    any_port = {"listen": "127.0.0.1:0"}
    (tmp_path / "runyard.yaml").write_text(json.dumps(world.settings | {"grpc": any_port, "http": any_port}))
    with ExitStack() as stack:
        yield lambda *arguments, terminal=False, program=RUNYARD: stack.enter_context(
            closing(Command(tmp_path, arguments, terminal, program))
        )
