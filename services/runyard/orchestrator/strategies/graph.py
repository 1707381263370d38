"""Declared nodes and edges. Nodes run in waves, so what happens never depends on which branch is quicker."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from runyard.ext import RunContext, RunFailed, strategy
from runyard.ext.conditions import evaluate, exact_integer
from runyard.ext.text import clean, dump_json, parse_json
from runyard.ext.turns import joined
from runyard.orchestrator.strategies.graph_checks import graph_problems, source_of, upstream
from runyard.v1.agent_pb2 import Graph, GraphEdge, GraphNode
from runyard.v1.message_pb2 import ToolCall
from runyard.v1.run_pb2 import DECISION_SKIP


@strategy(problems=graph_problems)
async def graph(run: RunContext) -> str:
    nodes = {node.id: node for node in run.agent.graph.nodes}
    # For each node that an edge has reached: what came along those edges, by the node that sent it.
    arrived: dict[str, dict[str, str]] = {next(iter(nodes)): {"": run.input}}
    visits = Counter(dict.fromkeys(nodes, 0))
    outputs: dict[str, Any] = {}
    scope = {"input": _value(run.input), "outputs": outputs, "visits": visits}
    ends: list[tuple[str, str]] = []
    while arrived:
        wave = [nodes[name] for name in _ready(run.agent.graph, arrived)]
        for node in wave:
            if 0 < node.max_visits <= visits[node.id]:
                raise RunFailed("GRAPH_LOOP_LIMIT", f"node {node.id!r} has used its max_visits of {node.max_visits}")
        visits.update(node.id for node in wave)
        inputs = [_input(node, joined(list(arrived.pop(node.id).items())), scope) for node in wave]
        texts = await run.gather(*(_visit(run, n, visits[n.id], text) for n, text in zip(wave, inputs, strict=True)))
        outputs.update((node.id, _value(text)) for node, text in zip(wave, texts, strict=True))
        for node, text in zip(wave, texts, strict=True):
            leaving = [edge for edge in run.agent.graph.edges if source_of(edge) == node.id]
            taken = [edge for edge in leaving if _holds(edge, scope | {"output": outputs[node.id]})]
            for edge in taken:
                arrived.setdefault(edge.to, {})[node.id] = text
            if not taken:
                ends.append((node.id, text))
    return joined(ends)


async def _visit(run: RunContext, node: GraphNode, visit: int, input: str) -> str:
    key = node.id if visit == 1 else f"{node.id}:{visit}"
    if node.member:
        return await run.member(key, node.member.partition("@")[0], input)
    if node.tool:
        call = ToolCall(id=key, tool=node.tool, arguments_json=input if isinstance(_value(input), dict) else "{}")
        [result] = await run.tools(key, [call], reason=f"Node {node.id!r} of the graph makes this call.")
        if result.is_error:
            raise RunFailed("GRAPH_NODE_FAILED", f"node {node.id!r} failed: {result.result}")
        return result.result
    approval = await run.ask(key, f"{node.approval}\n\n{input}")
    if approval.decision == DECISION_SKIP:
        raise RunFailed("GRAPH_NOT_APPROVED", f"node {node.id!r} was not approved. {approval.note}".strip())
    return input


def _ready(graph: Graph, arrived: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A join waits for each branch that can still reach it, unless only by coming round a loop again."""

    def waits(name: str) -> bool:
        came = arrived[name].keys()
        missing = {source_of(edge) for edge in graph.edges if edge.to == name} - came
        return bool(arrived.keys() & (upstream(graph, missing, name) - upstream(graph, came, name)))

    # Joins that wait for each other would wait for ever.
    return [name for name in arrived if not waits(name)] or [next(iter(arrived))]


def _value(text: str) -> Any:
    """What an expression sees: a JSON object or list as data, and anything else as text."""
    try:
        # The round trip fits integers to what CEL can hold.
        value = json.loads(dump_json(parse_json(text)), parse_int=exact_integer)
    except ValueError:
        return text
    return value if isinstance(value, dict | list) else text


def _input(node: GraphNode, incoming: str, scope: dict[str, Any]) -> str:
    if not node.input:
        return incoming
    try:
        value = evaluate(node.input, scope | {"output": _value(incoming)})
        if node.tool and not isinstance(value, dict):
            raise ValueError("a tool's arguments must be a map")
        # CEL maps have no order, and the text must be the same whenever the run resumes.
        return clean(value) if isinstance(value, str) else dump_json(value, sort_keys=True)
    except (ValueError, TypeError) as error:
        raise RunFailed("GRAPH_EXPRESSION", f"the input of node {node.id!r}: {error}") from None


def _holds(edge: GraphEdge, scope: dict[str, Any]) -> bool:
    try:
        holds = evaluate(edge.when, scope) if edge.when else True
        if not isinstance(holds, bool):
            raise ValueError(f"{edge.when} is neither true nor false")
    except ValueError as error:
        raise RunFailed("GRAPH_EXPRESSION", f"the edge from {source_of(edge)!r} to {edge.to!r}: {error}") from None
    return holds
