"""The scripted model and its HTTP server, under the names that these tests use."""

from runyard.testing import ScriptedModel as ScriptedProvider
from runyard.testing import Turn, call, steps_taken
from runyard.testing.http import HttpServer

__all__ = ["HttpServer", "ScriptedProvider", "Turn", "call", "steps_taken"]
