"""The built-in strategies and agents, added through the same API as any extension's."""

from collections.abc import Iterable

from runyard.ext import Extension
from runyard.orchestrator.strategies import basic, graph, planning, research
from runyard.v1.agent_pb2 import Agent, ContextOptions
from runyard.v1.message_pb2 import ToolDefinition

HELPFUL = "Answer briefly and truthfully. Use a tool when it helps, and cite passages by their number, as in [1]."
RESEARCH_TOOLS = ("document_search", "memory_search", "web_search", "web_fetch")
# These strategies ask no model themselves. They only pass work on to their members.
RELAYS = ("sequential", "parallel", "graph")

BUILTIN = Extension(
    "Runyard",
    strategies=[
        basic.single,
        basic.tool_loop,
        basic.sequential,
        basic.parallel,
        basic.hierarchical,
        planning.plan,
        planning.auto,
        research.research,
        graph.graph,
    ],
    agents=[
        Agent(name="assistant", description="Answers with the built-in tools.", instructions=HELPFUL),
        Agent(
            name="adaptive",
            description="Answers with the built-in tools, and plans when a request takes several steps.",
            instructions=HELPFUL,
            strategy="auto",
        ),
        Agent(
            name="researcher",
            description="Searches, reads and takes notes, then writes a cited report.",
            instructions="Report only what your sources support.",
            strategy="research",
            context=ContextOptions(use_memory=True),
        ),
    ],
)


def builtin_tools(agent: Agent, available: Iterable[ToolDefinition]) -> list[str]:
    names = [tool.name for tool in available if tool.builtin]
    return [name for name in names if agent.strategy != "research" or name in RESEARCH_TOOLS]
