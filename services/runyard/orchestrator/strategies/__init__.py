"""The built-in strategies and agents, added through the same API as any extension's."""

from runyard.ext import Extension
from runyard.orchestrator.strategies.loop import single, tool_loop
from runyard.orchestrator.strategies.output import perform
from runyard.v1.agent_pb2 import Agent

__all__ = ["BUILTIN", "perform"]

HELPFUL = "Answer briefly and truthfully. Use a tool when it helps, and cite passages by their number, as in [1]."

BUILTIN = Extension(
    "Runyard",
    strategies=[single, tool_loop],
    agents=[Agent(name="assistant", description="Answers with the built-in tools.", instructions=HELPFUL)],
)
