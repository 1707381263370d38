"""Test your own agents, tools and strategies: a real mesh, a scripted model, and a crash at each step."""

from runyard.testing.mesh import Mesh
from runyard.testing.model import ScriptedModel, Turn, call, steps_taken

__all__ = ["Mesh", "ScriptedModel", "Turn", "call", "steps_taken"]
