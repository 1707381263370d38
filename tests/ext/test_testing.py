"""Runs the manual's pages on testing and on pydantic-ai as a user would: in a pytest suite of their own."""

import subprocess
import sys

from tests.support.pages import blocks

MORE = """
import pytest
from runyard.testing import Mesh, call


def test_a_pydantic_ai_agent_from_the_configuration():
    with Mesh("runyard.yaml") as mesh:
        mesh.model.script = [call("lookup", order=7), call("refund", order=7), "Done."]
        assert mesh.run("Where is order 7?", agent="support", options={"models": ["smart"]}).output == "Done."
        assert mesh.model.requests[-1]["messages"][-1]["content"] == "Refunded order 7 to root."


def test_the_script_reports_what_did_not_match():
    with pytest.raises(AssertionError, match="no turn is left.*Surprise.*nothing asked.*Spare"), Mesh() as mesh:
        assert mesh.run("Surprise").error.reason
        mesh.model.script = ["Spare"]
"""
CONFIGURATION = """
extensions: [support.py]
database_url: postgresql://127.0.0.1:1/never-opened
models: {smart: [openai/never-called]}
"""


def test_a_users_own_suite(tmp_path):
    shop, test_shop = blocks("testing.md", "python")
    files = {"shop.py": shop, "test_shop.py": test_shop, "support.py": blocks("pydantic-ai.md", "python")[0]}
    for name, text in (files | {"test_more.py": MORE, "runyard.yaml": CONFIGURATION}).items():
        (tmp_path / name).write_text(text)
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--durations=3", "-p", "no:asyncio"]
    result = subprocess.run(pytest, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert "4 passed" in result.stdout and not result.returncode and not result.stderr, result.stdout + result.stderr
