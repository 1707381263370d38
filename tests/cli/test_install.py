"""What a user installs works outside the checkout."""

import asyncio
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import fixed_day
from tests.support.provider import call, steps_taken
from tests.support.servers import ROOT

FIRST_RUN = ROOT / "examples" / "first_run.py"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
pytestmark = pytest.mark.timeout(600)


def uv(*arguments):
    done = subprocess.run([Path(sys.executable).with_name("uv"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def environment(folder):
    uv("venv", "--python", sys.executable, folder)
    return folder / "bin" / "python"


def wheel(project, folder):
    uv("build", "--wheel", project, "--out-dir", folder)
    return next(folder.glob("*.whl"))


def install(python, requirement):
    """Without the pins, as a user would."""
    uv("pip", "install", "--python", python, "--reinstall-package", "runyard", requirement)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("venv"))


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_an_install_runs_the_main_job(python, source, spawn, world, tmp_path, monkeypatch):
    # Otherwise every command compiles every library again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    install(python, wheel(ROOT, tmp_path) if source == "wheel" else f"runyard @ git+{ROOT.as_uri()}")
    world.provider.script = lambda body: (
        call("task_create", title="Tell Ana") if body.get("tools") and not steps_taken(body) else "Answered."
    )
    said = await spawn(FIRST_RUN, program=[python]).ended()
    assert "site-packages/runyard/cli/examples" in said
    assert "Answered.\n\nSources:" in said and "warranty.md" in said
    assert "wants to call task_create" in said and "runyard approvals approve" in said
    assert "← task_create" not in said and "What to try next" in said

    installed = [python.with_name("runyard")]
    said = await spawn("approvals", "approve", re.search(r"apr_\w+", said)[0], program=installed).ended()
    assert "← task_create" in said and "Answered." in said
    assert await spawn("--version", program=installed).ended() == f"runyard {VERSION}\n"


def test_every_part_has_the_same_version():
    files = ["services/client/pyproject.toml", "helm/runyard/Chart.yaml", "deploy/Dockerfile", "deploy/compose.yaml"]
    for file in files:
        found = re.findall(
            r'(?:^version = "|^version: |^appVersion: |\brunyard:)(\d[\d.]+)', (ROOT / file).read_text(), re.M
        )
        assert set(found) == {VERSION}, file


async def test_the_client_wheel_needs_nothing_of_the_server(cli, tmp_path):
    python = environment(tmp_path / "venv")
    install(python, wheel(ROOT / "services" / "client", tmp_path))
    installed = {line.split("==")[0] for line in uv("pip", "freeze", "--python", python).splitlines() if "==" in line}
    assert installed <= {"googleapis-common-protos", "grpcio", "protobuf", "typing-extensions"}
    script = "from runyard.client import Client; print(Client().run('hi').output)"
    assert await asyncio.to_thread(subprocess.check_output, [python, "-c", script]) == b"Hello.\n"


async def test_make_run_with_the_real_local_models(python, spawn, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    install(python, ROOT)
    # Tests share the cores, and a second thread would mostly wait for the first.
    (tmp_path / "runyard.yaml").write_text("providers: {local: {options: {threads: 1}}}")
    pin = f"import runpy, sys\nif 'run' in sys.orig_argv: runpy.run_path({fixed_day.__file__!r})['fixed_day']().start()"
    (tmp_path / "sitecustomize.py").write_text(pin)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    first_run = spawn(FIRST_RUN, program=[python], terminal=True)
    await first_run.expect(r"(?s)10 years.*Sources:\s+\[\d\] warranty.md")
    await first_run.expect(r"(?s)wants to call task_create.*30 days.*\[a\]pprove")
    first_run.type("a\n")
    said = await first_run.ended()
    assert "← task_create: " in said and "sitecustomize" not in said
    assert said.count("tiny local model") == 1
    assert "What to try next" in said
