"""What can be seen to be wrong with a graph before it runs."""

from collections import defaultdict
from collections.abc import Set
from graphlib import CycleError, TopologicalSorter

from runyard.ext import Agent, Problems
from runyard.ext.conditions import expression_problem
from runyard.ext.problems import may_call, repeats, under
from runyard.ext.text import suggest
from runyard.v1.agent_pb2 import Graph, GraphEdge

MAX_NODES, MAX_EDGES = 100, 500
VARIABLES = ("input", "output", "outputs", "visits")


def source_of(edge: GraphEdge) -> str:
    return str(getattr(edge, "from"))


def upstream(graph: Graph, targets: Set[str], avoiding: str = "") -> set[str]:
    """The targets, and every node with a path to one of them that does not pass through `avoiding`."""
    sources = defaultdict(set)
    for edge in graph.edges:
        sources[edge.to].add(source_of(edge))
    found, pending = set(), set(targets) - {avoiding}
    while pending:
        found.add(name := pending.pop())
        pending |= sources[name] - found - {avoiding}
    return found


def graph_problems(agent: Agent) -> Problems:
    return under("graph", _graph_problems(agent))


def _graph_problems(agent: Agent) -> Problems:
    graph = agent.graph
    if not 0 < len(graph.nodes) <= MAX_NODES or len(graph.edges) > MAX_EDGES:
        yield "nodes", f"a graph has 1 to {MAX_NODES} nodes and at most {MAX_EDGES} edges"
        return
    ids = [node.id for node in graph.nodes]
    yield from repeats("nodes[{}].id", ids)
    for index, node in enumerate(graph.nodes):
        if not (node.id.isascii() and node.id.replace("-", "_").isidentifier() and len(node.id) <= 64):
            yield f"nodes[{index}].id", "must be up to 64 letters, digits, `_` and `-`, and not start with a digit"
        if not (node.member or node.tool or node.approval):
            yield f"nodes[{index}]", "needs a member, a tool or an approval"
        if node.tool and not may_call(agent, node.tool):
            yield f"nodes[{index}].tool", f"{node.tool!r} is not one of the agent's tools"
        yield from _expression_problems(f"nodes[{index}].input", node.input)
    for index, edge in enumerate(graph.edges):
        for end in ("from", "to"):
            if (name := getattr(edge, end)) not in ids:
                yield f"edges[{index}].{end}", f"no node {name!r}{suggest(name, ids)}"
        yield from _expression_problems(f"edges[{index}].when", edge.when)
    yield from _route_problems(graph)


def _expression_problems(field: str, expression: str) -> Problems:
    if expression and (problem := expression_problem(expression, VARIABLES)):
        yield field, problem


def _route_problems(graph: Graph) -> Problems:
    start = graph.nodes[0].id
    for index, node in enumerate(graph.nodes):
        if start not in upstream(graph, {node.id}):
            yield f"nodes[{index}]", f"no path leads from the first node, {start!r}, to {node.id!r}"
    bounded = {node.id for node in graph.nodes if node.max_visits}
    unbounded = TopologicalSorter[str]()
    for edge in graph.edges:
        if edge.to not in bounded:
            unbounded.add(edge.to, getattr(edge, "from"))
    try:
        unbounded.prepare()
    except CycleError as error:
        yield "edges", f"the loop {' -> '.join(error.args[1])} needs max_visits on one of its nodes"
