import pytest

from runyard.v1.run_pb2 import DECISION_SKIP
from tests.strategies.scenarios import agent, by_agent, last_said


def graph(edges, **nodes):
    """Edges are `from>to` or `from>to?condition`. A node that is not described is a member that echoes."""
    parsed = []
    for edge in edges:
        ends, _, when = edge.partition("?")
        parsed.append(dict(zip(("from", "to"), ends.split(">"), strict=True), when=when))
    names = dict.fromkeys([end for edge in parsed for end in (edge["from"], edge["to"])] or nodes)
    described = [{"id": name, **nodes.get(name, {})} for name in names]
    filled = [node if node.keys() & {"tool", "approval"} else {"member": "echo", **node} for node in described]
    flow = agent("flow", strategy="graph", tools=["calculator", "refund"], graph={"nodes": filled, "edges": parsed})
    return [agent("echo"), agent("judge"), flow]


@pytest.mark.parametrize(("level", "path"), [(5, ["start", "page", "log"]), (1, ["start", "file", "log"])])
async def test_conditions_choose_a_branch_and_the_join_does_not_wait_for_the_other(rig, level, path):
    edges = ["start>page?output.level > 3", "start>file?input.level <= 3", "page>log", "file>log"]
    run = await rig.play(graph(edges), last_said, f'{{"level": {level}}}')
    assert (rig.steps("member_started"), run.output) == (path, f'{{"level": {level}}}')


async def test_a_join_waits_for_the_longer_branch(rig):
    agents = graph(["a>short", "a>long", "long>longer", "short>join", "longer>join"], long={"input": "output + '!'"})
    run = await rig.play(agents, last_said)
    assert rig.steps("member_started").count("join") == 1
    assert run.output == "## short\n\nhi\n\n## longer\n\nhi!"


async def test_a_join_waits_for_a_branch_that_loops(rig):
    edges = ["a>quick", "a>try", "try>fix?visits.fix < 2", "fix>try", "try>join?visits.fix == 2", "quick>join"]
    await rig.play(graph(edges, fix={"max_visits": 2}), last_said)
    assert rig.steps("member_started")[3:] == ["fix", "try:2", "fix:2", "try:3", "join"]


async def test_a_loop_that_passes_its_bound_fails(rig):
    agents = graph(["draft>review", "review>draft?output != 'OK'"], draft={"max_visits": 3}, review={"member": "judge"})
    assert (await rig.play(agents, by_agent(echo="text", judge="OK"))).output == "OK"
    run = await rig.play(agents, by_agent(echo="text", judge="no"))
    assert (run.error.reason, len(rig.steps("member_started"))) == ("GRAPH_LOOP_LIMIT", 6)


async def test_a_tool_node_builds_its_arguments_with_exact_numbers(rig):
    await rig.play(graph([], pay={"tool": "refund", "input": "{'ids': input}"}), [], str([2**53 + 1, 10**30 + 1]))
    assert rig.endpoint.arguments == [{"ids": [2**53 + 1, str(10**30 + 1)]}]


async def test_odd_values_elsewhere_in_the_data_do_not_break_a_condition(rig):
    odd = r'{"level": 5, "name": "\ud800\u0000", "big": 123456789012345678901234567890, "none": null}'
    run = await rig.play(graph(["a>b?output.level > 3"]), last_said, odd)
    assert (rig.steps("member_started"), run.output) == (["a", "b"], odd), run.error


async def test_nothing_follows_an_approval_that_is_skipped(rig):
    agents = graph(["ask>pay"], ask={"approval": "Pay?"}, pay={"tool": "refund"})
    run = await rig.play(agents, [], decision=DECISION_SKIP)
    assert rig.seen("approval_requested")[0].approval.reason == "Pay?\n\nhi"
    assert (run.error.reason, rig.endpoint.received) == ("GRAPH_NOT_APPROVED", [])


@pytest.mark.parametrize(
    ("agents", "reason", "words"),
    [
        (graph(["a>b?output.level > 3"]), "GRAPH_EXPRESSION", "from 'a' to 'b'"),
        (graph(["a>b?output"]), "GRAPH_EXPRESSION", "neither true nor false"),
        (graph([], a={"tool": "calculator", "input": "input"}), "GRAPH_EXPRESSION", "must be a map"),
        (graph([], a={"input": "b'bytes'"}), "GRAPH_EXPRESSION", "node 'a'"),
        (graph([], a={"tool": "calculator", "input": "{'expression': '1/0'}"}), "GRAPH_NODE_FAILED", "node 'a'"),
    ],
)
async def test_a_fault_names_its_place(rig, agents, reason, words):
    run = await rig.play(agents, last_said)
    assert run.error.reason == reason and words in run.error.message
