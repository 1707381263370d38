"""Loaded into each replica by `--sabotage`."""

import os

from safeguards import SABOTAGES

import runyard.mesh  # noqa: F401

SABOTAGES[os.environ["SABOTAGE"]]()
