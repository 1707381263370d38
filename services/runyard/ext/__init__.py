"""What a package needs to add tools, strategies, providers, sources, agents and triggers."""
# ruff: noqa: F403

from runyard.ext.extension import *
from runyard.ext.providers import *
from runyard.ext.sources import *
from runyard.ext.strategies import *
from runyard.ext.tools import *
