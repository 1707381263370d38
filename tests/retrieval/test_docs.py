"""Runs what docs/documents.md shows."""

import asyncio
import os
import re
import sys
from pathlib import Path

from runyard.kit.settings import load_settings
from runyard.v1.retrieval_pb2 import SyncSourceRequest
from tests.retrieval.calls import found, listed
from tests.support.servers import ROOT


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/documents.md").read_text(), re.S)


async def test_the_commands(start, tmp_path):
    mesh = await start()
    [script] = blocks("sh")
    reach = {"RUNYARD_SERVER": mesh.process.grpc_address, "RUNYARD_API_KEY": mesh.key}
    environment = os.environ | reach | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell = await asyncio.create_subprocess_exec(
        "sh", "-ec", script, cwd=tmp_path, env=environment, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await shell.communicate()
    assert shell.returncode == 0
    assert b"Money comes back within thirty days." in output
    assert await listed(mesh, "policies") == []


def test_the_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    (tmp_path / "runyard.yaml").write_text("".join(blocks("yaml")))
    settings = load_settings(tmp_path / "runyard.yaml")
    assert settings.embedding.dimensions == 512


async def test_the_source(start):
    [code], defined = blocks("python"), {}
    exec(code, defined)
    mesh = await start(extensions=[defined["extension"]])
    assert [step.done async for step in mesh.retrieval.SyncSource(SyncSourceRequest(source="wiki", collection="docs"))]
    assert await found(mesh, "open", filter={"space": "shop"}) == ["hours.md"]
