"""The snippets and tables in docs/models.md."""

from runyard.ext import Fault
from runyard.kit.settings import load_settings
from runyard.router.endpoints import VENDORS
from tests.router.calls import statuses
from tests.support.pages import blocks
from tests.support.servers import ROOT

PAGE = (ROOT / "docs" / "models.md").read_text()


async def test_the_configuration(start_mesh, tmp_path, monkeypatch, rig):
    monkeypatch.setenv("ACME_KEY", "secret")
    rig[1].replies = [{"models": [{"model": "llama3.2:latest", "context_length": 8192}]}]
    (configuration,) = blocks("models.md", "yaml")
    (tmp_path / "runyard.yaml").write_text(configuration.replace("http://127.0.0.1:11434", rig[1].url))
    mesh = await start_mesh("router", **load_settings(tmp_path / "runyard.yaml").model_dump(exclude_unset=True))

    assert [(model.name, model.priced, model.context_window) for model in await statuses(mesh, "default")] == [
        ("acme/big", True, 128_000),
        ("ollama/llama3.2", True, 8192),
        ("aws/us.anthropic.claude-opus-4-8", True, 1_000_000),
    ]


def test_the_tables_name_every_default_model_and_fault():
    for name in [f"{name}/{vendor.default_model}" for name, vendor in VENDORS.items()] + [f.value for f in Fault]:
        assert f"`{name}`" in PAGE
