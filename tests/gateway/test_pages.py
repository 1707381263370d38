"""Runs the commands of docs/api.md and docs/identity.md."""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.gateway.wire import ask
from tests.support.pages import blocks
from tests.support.servers import ROOT, tool


@pytest.fixture
def shell(mesh, model, tmp_path):
    async def run(script, **more):
        path = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".tools/bin"), os.environ["PATH"]])
        env = {"RUNYARD_API_KEY": mesh.key, "RUNYARD_SERVER": mesh.process.grpc_address, "RUNYARD_URL": mesh.http}
        process = await asyncio.create_subprocess_exec(
            "bash", "-ec", script, cwd=tmp_path, env=os.environ | env | {"PATH": path} | more, stdout=-1, stderr=-1
        )
        output, errors = await process.communicate()
        assert process.returncode == 0, (output, errors)
        return output.decode()

    return run


async def test_the_api_page(shell, http):
    tool("grpcurl")
    grpcurl, connect, _, orchestrate = blocks("api.md", "sh")
    assert '"output": "Hello there."' in await shell(grpcurl)
    assert json.loads(await shell(connect))["runs"][0]["output"] == "Hello there."
    assert json.loads(await shell(orchestrate))["message"]["content"] == "Hello there."
    refusal = await http.post("/api/v1/orchestrate", json=ask(context={"historyWindow": 51}))
    assert refusal.json() == json.loads(blocks("api.md", "json")[0])


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is missing")
async def test_a_javascript_caller_from_the_protos(shell, tmp_path):
    (tmp_path / "ask.js").write_text(blocks("api.md", "js")[0])
    quiet = {f"npm_config_{name}": "false" for name in ("audit", "fund", "update_notifier")}
    output = await shell(blocks("api.md", "sh")[2], RUNYARD_SOURCE=str(ROOT), npm_config_prefer_offline="true", **quiet)
    assert output.endswith("Hello there.\n")


async def test_the_identity_page(shell):
    caller = json.loads(await shell(blocks("identity.md", "sh")[0]))
    assert (caller["tenant"], caller["user"]) == ("acme", "ada")
