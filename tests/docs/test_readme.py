"""Runs the README's commands as they are written, and checks the manual's links and paths."""

import asyncio
import os
import re
import sys
from pathlib import Path

from runyard.kit.settings import load_settings
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.pages import blocks
from tests.support.processes import Server
from tests.support.servers import ROOT, tool

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]


async def test_the_readme(tmp_path, provider):
    programs = [Path(sys.executable).parent, Path(tool("grpcurl")).parent, os.environ["PATH"]]
    provider.script = lambda _: "Within 30 days."
    (tmp_path / "desk.yaml").write_text(blocks("../README.md", "yaml")[0])
    (tmp_path / "ask.py").write_text(blocks("../README.md", "python")[0])
    async with (
        ScriptedEmbeddings() as embeddings,
        Server(tmp_path, data_dir=tmp_path / ".runyard", **embeddings.settings(**provider.settings)) as server,
    ):
        ingest = f"runyard ingest '{ROOT}/services/runyard/cli/examples/documents' --collection handbook\n"
        script = ingest + "".join(blocks("../README.md", "sh")) + f"RUNYARD_SERVER={server.address} python ask.py"
        shell = await asyncio.create_subprocess_exec(
            *(
                "bash",
                "-ec",
                script.replace("127.0.0.1:50051", server.address).replace("http://127.0.0.1:8080", server.http),
            ),
            cwd=tmp_path,
            env=os.environ | {"PATH": os.pathsep.join(map(str, programs))},
            stdout=asyncio.subprocess.PIPE,
        )
        said = (await shell.communicate())[0].decode()
    assert (shell.returncode, len(provider.requests)) == (0, 4), said
    for words in ("runyard.v1.RetrievalService", "text_delta", "RUN_STATE_SUCCEEDED", "modelUsed", ".md"):
        assert words in said
    assert said.endswith("Within 30 days.")


def test_the_settings_in_the_manual_load(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", "secret")
    loaded = []
    for page in ("waits.md", "configuration.md"):
        (tmp_path / "runyard.yaml").write_text(next(text for text in blocks(page, "yaml") if "kind:" not in text))
        loaded.append(load_settings(tmp_path / "runyard.yaml"))
    assert (loaded[0].webhooks[0].tenants, loaded[1].limits.max_steps) == (["default"], 20)


def test_links_and_the_map_of_the_code_lead_somewhere():
    prose = {page: re.sub(r"`[^`\n]*`", "", page.read_text()) for page in PAGES}
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\(([^):#]+)[)#]", prose[page])]
    walk = (ROOT / "docs/architecture.md").read_text().partition("## One run")[2].partition("## Why")[0]
    named = re.findall(r"`(\w+/[\w/]+\.py)`", walk)
    paths = [ROOT / "services/runyard" / ("" if path.startswith("kit/") else "orchestrator") / path for path in named]
    assert [path for path in (*links, *paths) if not path.exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
