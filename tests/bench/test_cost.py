"""The cost benchmark runs, checks its answers and judges its targets."""

import json
import subprocess
import sys

import pytest

from bench.cost import report
from bench.cost.load import TOKEN, checked_run, prompt
from tests.support.servers import ROOT


def test_one_small_round_gives_a_table_and_a_plot(tmp_path):
    options = "--only bare,runyard --workloads tools-burst --rounds 1 --runs 2 --seconds 0 --warm-up 1 --first-tokens 1"
    subprocess.run([sys.executable, "-m", "bench.cost", *options.split(), "--out", tmp_path], cwd=ROOT, check=True)

    results = json.loads((tmp_path / "cost.json").read_text())
    assert results["bare"]["tools-burst"][0] > 0 < results["runyard"]["tools-burst"][0]
    assert "Embedded CPU, tools burst / bare loop" in (tmp_path / "cost.md").read_text()
    assert "Runyard, embedded" in (tmp_path / "cost.svg").read_text()


async def test_an_answer_that_lacks_a_token_is_refused():
    async def stream(_):
        yield TOKEN * 4

    with pytest.raises(AssertionError, match="a wrong answer"):
        await checked_run(stream, prompt(chunks=5))


def test_a_target_is_judged_round_by_round_against_the_cheapest_rival():
    rounds = {"runyard-cluster": [60, 60, 60], "agno-durable": [100, 400, 100], "aegra": [300, 200, 300]}
    [row] = report.target_rows({name: {"tools-burst": values} for name, values in rounds.items()})
    assert row[1:] == ["0.60 (0.30–0.60)", "0.17", "**missed**"]
