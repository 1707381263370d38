import asyncio
import json

import pytest

from runyard.v1.run_pb2 import DECISION_REJECT, RUN_STATE_CANCELLED, RUN_STATE_FAILED
from tests.strategies.scenarios import SCENARIOS, SUM, agent, by_agent, last_said, speaker, text_of
from tests.support.provider import Turn, call

PAIR = [agent("a"), agent("b")]
BROKEN = Turn("no such request", status=400)


def echo(body):
    return f"{speaker(body)}({last_said(body)})"


async def test_sequential_hands_each_output_on_for_its_rounds(rig):
    run = await rig.play([*PAIR, agent("line", strategy="sequential", members=["a", "b@1"], max_rounds=2)], echo)
    assert run.output == "b(a(b(a(hi))))"
    assert rig.steps("model_finished") == ["a/1", "b/1", "a:2/1", "b:2/1"]


async def test_parallel_members_run_at_once_and_join_in_order(rig):
    both = asyncio.Barrier(2)

    async def meet(body):
        await both.wait()
        return echo(body)

    run = await rig.play([*PAIR, agent("fan", strategy="parallel", members=["b", "a"])], meet)
    assert run.output == "## b\n\nb(hi)\n\n## a\n\na(hi)"


async def test_a_coordinator_merges_parallel_outputs(rig):
    run = await rig.play([*PAIR, agent("fan", strategy="parallel", members=["a", "b"], coordinator="a")], echo)
    assert run.output.startswith("a(Merge")
    assert "a(hi)" in run.output and "b(hi)" in run.output


@pytest.mark.parametrize("strategy", ["sequential", "parallel"])
async def test_a_failed_member_fails_its_team(rig, strategy):
    run = await rig.play([*PAIR, agent("team", strategy=strategy, members=["a", "b"])], by_agent(a="fine", b=BROKEN))
    assert (run.state, run.output) == (RUN_STATE_FAILED, "")
    assert "b failed" in run.error.message
    assert sorted(bool(finished.error.reason) for finished in rig.seen("member_finished")) == [False, True]


async def test_a_hierarchical_team_speaks_as_its_coordinator(rig):
    boss = agent("boss", tools=["calculator"], model_settings={"temperature": 0.5})
    team = agent("firm", strategy="hierarchical", members=["a", "b"], coordinator="boss")
    asks = Turn("", [("b", {"input": "one"}), *SUM.calls, ("b", {"task": "two"})])
    run = await rig.play([*PAIR, boss, team], by_agent(boss=[asks, "done"], others=echo))
    first, last = rig.provider.requests[0], rig.provider.requests[-1]
    assert run.output == "done"
    assert {tool["function"]["name"] for tool in first["tools"]} == {"calculator", "a", "b"}
    assert first["temperature"] == 0.5
    assert [text_of(message) for message in last["messages"][-3:]] == ["b(one)", "42", "b(two)"]


async def test_a_coordinator_is_told_that_a_member_failed(rig):
    team = agent("firm", strategy="hierarchical", members=["a", "b"])
    run = await rig.play([*PAIR, team], by_agent(firm=[call("b", input="x"), last_said], b=BROKEN))
    assert "no such request" in run.output
    assert rig.seen("member_finished")[0].error.reason


async def test_a_member_with_an_input_schema_is_offered_with_it(rig):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    agents = [agent("7", input_schema_json=json.dumps(schema)), agent("firm", strategy="hierarchical", members=["7"])]
    run = await rig.play(agents, by_agent(firm=[call("7", city="Oslo"), last_said], others=echo))
    assert rig.provider.requests[0]["tools"][0]["function"]["parameters"]["required"] == ["city"]
    assert run.output == '7({"city": "Oslo"})'


async def test_a_rejection_two_members_deep_ends_the_run(rig):
    scenario = SCENARIOS["hierarchical"]
    run = await rig.play(scenario.agents, scenario.script, decision=DECISION_REJECT)
    assert run.state == RUN_STATE_CANCELLED
    assert rig.steps("approval_requested") == ["desk/clerk/1/tool/0"]
    assert not rig.endpoint.received


@pytest.mark.parametrize("limit", [{"max_total_tokens": 3000}, {"max_cost_usd": 0.02}, {"max_tool_calls": 7}])
async def test_one_budget_holds_across_twenty_parallel_members(rig, limit):
    members = [agent(f"m{n}", tools=["calculator"], model_settings={"max_output_tokens": 100}) for n in range(20)]
    spent = []

    def spend_all_that_is_allowed(body):
        spent.append(body.get("max_completion_tokens") or body["max_tokens"])
        return Turn("", SUM.calls, input_tokens=10, output_tokens=spent[-1])

    team = agent("crowd", strategy="parallel", members=[member.name for member in members], limits=limit)
    run = await rig.play([*members, team], spend_all_that_is_allowed)
    used = {
        "max_total_tokens": sum(spent) + 10 * len(spent),
        "max_cost_usd": (sum(spent) * 10 + 10 * len(spent) * 2) / 1e6,
        "max_tool_calls": len(rig.seen("tool_started")),
    }
    [(name, allowed)] = limit.items()
    assert run.state == RUN_STATE_FAILED and "LIMIT" in run.error.reason and run.error.reason != "STEP_LIMIT"
    assert 0 < used[name] <= allowed
