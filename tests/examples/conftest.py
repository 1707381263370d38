"""Follows an example's README in one shell, as its reader would. Only the ports and the models differ."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.embeddings import ScriptedEmbeddings
from tests.support.pages import blocks, saved_files
from tests.support.servers import ROOT, free_port

PORTS = ["50051", "8080", "9000", "6443", "2379", "2380"]


class Reader:
    def __init__(self, folder, shell, steps):
        self.folder, self.shell, self.steps = folder, shell, steps

    async def step(self, fails=False):
        """Runs the README's next block, and gives what it printed."""
        return await self.type(self.steps.pop(0), fails)

    async def type(self, commands, fails=False):
        self.shell.stdin.write(f"{{\n{commands}\n}} < /dev/null; echo @done\n".encode())
        output = ""
        while not output.endswith("@done\n"):
            line = (await self.shell.stdout.readline()).decode()
            output += line
            assert line and (fails or "@failed" not in line), output
        assert ("@failed" in output) == fails, output
        return output.removesuffix("@done\n")

    def records(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]


def copy_example(name, folder, ports):
    shutil.copytree(ROOT / "examples" / name, folder, dirs_exist_ok=True)
    for file in folder.glob("*.*"):
        if file.suffix in (".py", ".sh", ".yaml"):
            file.write_text(with_ports(file.read_text(), ports))


def with_ports(text, ports):
    return re.sub(rf"\b({'|'.join(ports)})\b", lambda match: str(ports[match[0]]), text)


@pytest.fixture
async def reader(request, tmp_path, provider):
    """Opens the example, or the manual's page, that the test's module names in `EXAMPLE`.

    Its `model` is the script. Where that is None, the default local model answers.
    """
    name, provider.script = request.module.EXAMPLE, request.module.model
    ports = {port: free_port() for port in PORTS}
    if name.endswith(".md"):
        page = ROOT / "docs" / name
        for file, text in saved_files(page).items():
            (tmp_path / file).write_text(with_ports(text, ports))
    else:
        page = ROOT / "examples" / name / "README.md"
        copy_example(name, tmp_path, ports)
    steps = [with_ports(block, ports) for block in blocks(page, "sh")]
    async with ScriptedEmbeddings() as embeddings:
        # Tests share the cores, and a second thread would mostly wait for the first.
        local = {"providers": {"local": {"options": {"threads": 1}}}}
        settings = embeddings.settings(**provider.settings) if provider.script else local
        environment = {f"RUNYARD_{key.upper()}": json.dumps(value) for key, value in settings.items()} | {
            "RUNYARD_GRPC__LISTEN": f"127.0.0.1:{ports['50051']}",
            "RUNYARD_HTTP__LISTEN": f"127.0.0.1:{ports['8080']}",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".tools/bin"), os.environ["PATH"]]),
        }
        shell = await asyncio.create_subprocess_exec(
            "bash",
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            cwd=tmp_path,
            env=os.environ | environment,
            start_new_session=True,
        )
        shell.stdin.write(b"trap 'echo @failed' ERR\n")
        try:
            yield Reader(tmp_path, shell, steps)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            await shell.wait()
