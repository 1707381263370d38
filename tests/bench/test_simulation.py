"""The simulation finds the promises kept, replays exactly, and fails when a safeguard is broken."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

SCHEDULES = "--count 60"


def simulate(options, **env):
    command = [sys.executable, "-m", "bench.simulation", *options.split()]
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, check=False)


def digest(done):
    return re.search(r"digest of all traces: (\w+)", done.stdout)[1]


def test_schedules_keep_the_promises_and_replay_exactly_whatever_ran_before():
    alone = simulate(SCHEDULES, PYTHONHASHSEED="1")
    assert alone.returncode == 0, alone.stdout + alone.stderr
    for happened in ("crash of", "freeze for more", "reply is lost", "takeover", "unknown outcome"):
        assert happened in alone.stdout

    assert digest(simulate(f"{SCHEDULES} --processes 3", PYTHONHASHSEED="2")) == digest(alone)


@pytest.mark.parametrize(
    ("sabotage", "promise"),
    [
        ("fence", "the log has no gap and is never rewritten"),
        ("ledger", "(a write is never repeated|the log tells of every write)"),
    ],
)
def test_a_sabotage_is_caught(sabotage, promise):
    done = simulate(f"--sabotage {sabotage}")
    assert done.returncode == 1
    assert re.search(f"BROKEN: {promise}", done.stdout), done.stdout + done.stderr
