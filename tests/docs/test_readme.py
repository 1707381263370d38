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

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]


async def test_the_readme(tmp_path, provider):
    programs = [Path(sys.executable).parent, Path(tool("grpcurl")).parent, os.environ["PATH"]]
    provider.script = lambda _: "Within 30 days."
    (tmp_path / "desk.yaml").write_text(blocks("../README.md", "yaml")[0])
    async with (
        ScriptedEmbeddings() as embeddings,
        Server(tmp_path, data_dir=tmp_path / ".runyard", **embeddings.settings(**provider.settings)) as server,
    ):
        ingest = f"runyard ingest '{ROOT}/services/runyard/cli/examples/documents' --collection handbook\n"
        script = ingest + "".join(blocks("../README.md", "sh"))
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
    assert (shell.returncode, len(provider.requests)) == (0, 3), said
    for words in ("Within 30 days.", ".md", "text_delta", "RUN_STATE_SUCCEEDED", "chat.completion"):
        assert words in said


def test_the_settings_in_the_manual_load(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", "secret")
    loaded = []
    for page in ("waits.md", "configuration.md"):
        (tmp_path / "runyard.yaml").write_text(next(text for text in blocks(page, "yaml") if "kind:" not in text))
        loaded.append(load_settings(tmp_path / "runyard.yaml"))
    assert (loaded[0].webhooks[0].tenants, loaded[1].limits.max_steps) == (["default"], 20)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.+)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_and_anchors_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    ]
    assert len(links) > 100
    assert [(page, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_pages_that_the_code_names_exist():
    folders = ["services/runyard", "services/console/src", "protos", "helm", "deploy", "bench", "examples"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.*") if file.suffix != ".pyc"]
    texts = [file.read_text(errors="replace") for file in files if file.is_file()]
    named = {link for text in texts for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert named
    assert [link for link in named if not leads_somewhere(ROOT / "README.md", link)] == []


def test_the_map_of_the_code_leads_somewhere():
    walk = (ROOT / "docs/architecture.md").read_text().partition("## One run")[2].partition("## Why")[0]
    named = re.findall(r"`(\w+/[\w/]+\.py)`", walk)
    paths = [ROOT / "services/runyard" / ("" if path.startswith("kit/") else "orchestrator") / path for path in named]
    assert [path for path in paths if not path.exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
