import os
from pathlib import Path

import pytest

from runyard.cli.folders import Walk


def folder(**files):
    for name, text in files.items():
        path = Path("docs", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return "docs"


async def test_a_refused_file_is_named_and_the_rest_goes_in(cli):
    docs = folder(**{"deep/a.md": "Otters juggle stones.", "bad.pdf": "no pdf", ".env": "secret", "skip.png": "x"})
    os.mkfifo("docs/pipe.txt")
    Path("docs/bad\udcff.txt").write_text("x")
    result = await cli(
        "ingest", docs, "-c", "mixed", "--exclude", "*.png", "--metadata", "team=red", "--json", expect=1
    )
    assert result.json["ingested"] == ["deep/a.md"]
    assert result.json["refused"].keys() == {"bad.pdf", "pipe.txt", "bad\udcff.txt"}
    assert "error: bad.pdf: " in result.err
    assert "[1] deep/a.md (in mixed)\n    Otters juggle" in (await cli("search", "otters", "--filter", "team=red")).out
    assert (await cli("search", "otters", "--filter", "team=blue", "--json")).json["hits"] == []
    assert (await cli("run", "otters?", "-c", "mixed")).out == "Hello.\n\nSources:\n  [1] deep/a.md\n"


async def test_prune_drops_what_left_and_keeps_what_was_refused(cli):
    docs = folder(**{"stays.md": "Alpha", "leaves.md": "Beta", "breaks.md": "Gamma"})
    assert (await cli("ingest", docs, "-c", "pruned")).out == "pruned: 3 ingested\n"
    Path("docs/leaves.md").unlink()
    Path("docs/breaks.md").write_text("")
    result = await cli("ingest", docs, "-c", "pruned", "--prune", expect=1)
    assert result.out == "pruned: 1 unchanged, 1 refused, 1 pruned\n"
    names = [document["name"] for document in (await cli("documents", "list", "-c", "pruned", "--json")).json]
    assert sorted(names) == ["breaks.md", "stays.md"]
    await cli("documents", "delete", "breaks.md", "-c", "pruned")
    assert (await cli("collections", "share", "pruned", "--json")).json["shared"]
    assert (await cli("reindex", "--json")).json["refused"] == {}
    assert "--yes" in (await cli("collections", "delete", "pruned", expect=2)).err
    await cli("collections", "delete", "pruned", "--yes")
    assert "pruned" not in (await cli("collections")).out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing", "--prune"], "missing: No such file"),
        (["docs/a.md", "--prune"], "give a folder"),
        (["docs/a.md", "docs/deep"], "would both be named a.md"),
        (["docs", "--exclude", "*"], "there is no file"),
        (["docs", "-c", ""], "collection"),
    ],
)
async def test_a_doubtful_ingest_changes_nothing(cli, arguments, said):
    folder(**{"a.md": "one", "deep/a.md": "two"})
    assert said in (await cli("ingest", "-c", "doubtful", *arguments, expect=2)).err
    assert "doubtful" not in (await cli("collections")).out


async def test_an_unknown_source_is_named(cli):
    assert "no source 'wiki'" in (await cli("collections", "sync", "c", "--source", "wiki", expect=2)).err


async def test_a_project_folder_gives_what_its_owner_would(cli):
    wanted = ["README.md", "app/keep.log", "app/main.py", "papers/vendor/terms.md"]
    ignored = [
        "app/debug.log",
        "app/drafts/a.md",
        "build/a.md",
        "node_modules/a/README.md",
        "py/pyvenv.cfg",
        "a.min.js",
    ]
    files = dict.fromkeys([*wanted, *ignored, "id_rsa", ".env"], "Otters")
    files |= {"deploy.txt": "ghp_" + "a1B2" * 9, ".gitignore": "*.log\r\n", "app/.gitignore": "/drafts/\n!keep.log"}
    docs = folder(**files)
    everything = await cli("ingest", docs, "-c", "project", "--no-ignore", "--allow-secrets", "--json")
    assert {*everything.json["ingested"]} == {*wanted, *ignored, "id_rsa", "deploy.txt"}
    result = await cli("ingest", docs, "-c", "project", "--prune", "--json")
    assert sorted(result.json["unchanged"]) == wanted
    assert {*result.json["pruned"]} == {*ignored, "id_rsa", "deploy.txt"}
    for name in ("node_modules/", "id_rsa", "deploy.txt", "app/debug.log", ".env"):
        assert name in result.err
        assert name in result.json["left_out"]
    assert "--allow-secrets" in (await cli("ingest", "docs/id_rsa", "-c", "project", expect=1)).err


def test_a_repository_s_rules_reach_a_folder_in_it_unless_they_ignore_it_whole(tmp_path):
    for name in (".git/HEAD", "docs/a.md", "docs/a.tmp", "site/a.tmp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("*.tmp\nsite/\n")
    assert [name for name, _ in Walk().files(tmp_path / "docs")] == ["a.md"]
    assert [name for name, _ in Walk().files(tmp_path / "site")] == ["a.tmp"]
