"""Loaded into each replica by `--sabotage`."""

import os

from safeguards import SABOTAGES

SABOTAGES[os.environ["SABOTAGE"]]()
