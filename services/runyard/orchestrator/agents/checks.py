"""What can be seen to be wrong from an agent's own definition. Problems are (field, message) pairs."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from runyard.ext.conditions import compile_expression
from runyard.ext.schemas import compile_schema, describe
from runyard.ext.text import suggest
from runyard.kit.errors import InvalidArgument
from runyard.orchestrator.agents.team import name_of, references
from runyard.orchestrator.strategies.graph import VARIABLES, upstream
from runyard.orchestrator.strategies.output import mismatch
from runyard.v1.agent_pb2 import Agent, Graph

Problems: TypeAlias = Iterable[tuple[str, str]]

MAX_NODES, MAX_EDGES = 100, 500
CEL_TYPES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "optional", "string", "type", "uint")
TEAMS = ("sequential", "parallel", "hierarchical")


def under(path: str, problems: Problems) -> Problems:
    return [(f"{path}.{field}", message) for field, message in problems]


def refuse(problems: Problems) -> None:
    fields: dict[str, str] = {}
    for field, message in problems:
        fields.setdefault(field, message)
    if fields:
        raise InvalidArgument("INVALID_DEFINITION", describe(fields), fields=fields)


def repeats(field: str, names: Iterable[str]) -> Problems:
    """`field` has `{}` where the index goes."""
    seen = Counter[str]()
    for index, name in enumerate(names):
        seen[name] += 1
        if name and seen[name] > 1:
            yield field.format(index), f"{name!r} is given twice"


def own_problems(agent: Agent, strategies: Collection[str]) -> Problems:
    if agent.strategy and agent.strategy not in strategies:
        yield "strategy", f"no strategy {agent.strategy!r}{suggest(agent.strategy, strategies)}"
    if agent.strategy in TEAMS and not agent.members:
        yield "members", f"a {agent.strategy} team needs at least one member"
    if agent.limits.HasField("timeout") and agent.limits.timeout.ToNanoseconds() <= 0:
        yield "limits.timeout", "must be more than 0"
    yield from repeats("tools[{}]", agent.tools)
    yield from _name_problems(agent)
    yield from _schema_problems(agent)
    if agent.strategy == "graph":
        yield from under("graph", _graph_problems(agent))
    elif agent.graph.nodes and not agent.strategy:
        yield "strategy", "an agent with a graph needs `strategy: graph`"


def _name_problems(agent: Agent) -> Problems:
    """A strategy knows its members and tools by name alone."""
    known: dict[str, str] = {}
    for field, reference in references(agent):
        name = name_of(reference)
        if known.setdefault(name, reference) != reference:
            yield field, f"{known[name]!r} and {reference!r} cannot both be in one team"
        if name in agent.tools:
            yield field, f"{name!r} is also the name of one of the agent's tools"
    yield from repeats("members[{}]", agent.members)


def _may_call(agent: Agent, tool: str) -> bool:
    return any(fnmatchcase(tool, listed) for listed in agent.tools)


def _schema_problems(agent: Agent) -> Problems:
    schemas = {"input_schema_json": agent.input_schema_json, "output_schema_json": agent.output_schema_json}
    schemas |= {f"examples[{i}].output_schema_json": e.output_schema_json for i, e in enumerate(agent.examples)}
    broken = dict(_unusable(schemas))
    yield from broken.items()
    yield from repeats("examples[{}].name", [example.name for example in agent.examples])
    for index, example in enumerate(agent.examples):
        if not example.input:
            yield f"examples[{index}].input", "an example needs an input"
        elif "input_schema_json" not in broken:
            yield from under(f"examples[{index}]", input_problems(agent, example.input))
        for position, tool in enumerate(example.tools_called):
            if not _may_call(agent, tool) and not any(references(agent)):
                yield f"examples[{index}].tools_called[{position}]", f"{tool!r} is not one of the agent's tools"


def _unusable(schemas: dict[str, str]) -> Problems:
    for field, schema in schemas.items():
        try:
            if schema:
                compile_schema(schema)
        except ValueError as error:
            yield field, str(error)


def input_problems(agent: Agent, text: str) -> Problems:
    if agent.input_schema_json and (problem := mismatch(agent.input_schema_json, text)):
        yield "input", f"does not fit the input_schema of {agent.name!r}: {problem}"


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
        if node.tool and not _may_call(agent, node.tool):
            yield f"nodes[{index}].tool", f"{node.tool!r} is not one of the agent's tools"
        yield from _expression_problems(f"nodes[{index}].input", node.input)
    for index, edge in enumerate(graph.edges):
        for end in ("from", "to"):
            if (name := getattr(edge, end)) not in ids:
                yield f"edges[{index}].{end}", f"no node {name!r}{suggest(name, ids)}"
        yield from _expression_problems(f"edges[{index}].when", edge.when)
    yield from _route_problems(graph)


def _expression_problems(field: str, expression: str) -> Problems:
    try:
        used = compile_expression(expression).variables() if expression else []
    except ValueError as error:
        yield field, f"not a CEL expression: {error}"
        return
    # A macro such as `list.all(x, ...)` brings a variable of its own.
    known = {*VARIABLES, *CEL_TYPES, *re.findall(r"\.\s*\w+\s*\(\s*(\w+)\s*,", expression)}
    for name in used:
        if name not in known and name.isidentifier():
            yield field, f"no variable {name!r}; there are {', '.join(VARIABLES)}"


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
