import json

import pytest

from runyard.v1.run_pb2 import RUN_STATE_FAILED, RUN_STATE_SUCCEEDED
from tests.strategies.scenarios import REFUND, SCENARIOS, SUM, agent, last_said
from tests.support.mesh import refused

COUNT = json.dumps({"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]})


@pytest.mark.parametrize("name", SCENARIOS)
async def test_each_strategy_waits_for_approval_and_writes_once(rig, name):
    scenario = SCENARIOS[name]
    run = await rig.play(scenario.agents, scenario.script)
    assert (run.state, run.output) == (RUN_STATE_SUCCEEDED, scenario.output), run.error
    assert len(rig.endpoint.received) == scenario.writes
    assert len([asked for asked in rig.seen("approval_requested") if asked.approval.tool]) == scenario.writes


async def test_single_makes_one_call_and_offers_no_tools(rig):
    run = await rig.play([agent("one", strategy="single", tools=["calculator"])], ["hello"])
    assert run.output == "hello"
    assert [request.get("tools") for request in rig.provider.requests] == [None]


async def test_only_listed_tools_run(rig):
    await rig.play([agent("narrow", tools=["calculator"])], [REFUND, "sorry"])
    assert [finished.is_error for finished in rig.seen("tool_finished")] == [True]
    assert not rig.endpoint.received


async def test_fenced_output_needs_no_repair(rig):
    run = await rig.play([agent("counter", output_schema_json=COUNT)], ['```json\n{"count": 3}\n```'])
    assert run.output == '{"count": 3}'


async def test_output_is_repaired_with_the_cause_shown(rig):
    run = await rig.play([agent("counter", output_schema_json=COUNT)], ["", '{"count": "three"}', '{"count": 3}'])
    assert run.output == '{"count": 3}'
    assert '$.count: "three" is not of type "integer"' in last_said(rig.provider.requests[-1])


@pytest.mark.parametrize(
    "answer",
    [
        'Here it is:\n```json\n{"count": 3}\n```\nAnything else?',
        'As in [1], the answer is {"count": 3}.',
        '```\n{"count": "3"}\n```',
        'It has the form {count}: {"count": 3}, that is, {"count":3}',
    ],
)
async def test_output_with_one_reading_is_taken(rig, answer):
    run = await rig.play([agent("counter", output_schema_json=COUNT)], [answer])
    assert json.loads(run.output) == {"count": 3}


@pytest.mark.parametrize("answer", ['Either {"count": 3} or {"count": 4}', '{"wrong": {"count": 3}, "cut": '])
async def test_output_with_no_one_reading_is_asked_for_again(rig, answer):
    run = await rig.play([agent("counter", output_schema_json=COUNT)], [answer, '{"count": 5}'])
    assert run.output == '{"count": 5}'


@pytest.mark.parametrize(("max_steps", "calls"), [(10, 3), (2, 2), (1, 1)])
async def test_repair_is_bounded_and_then_fails_clearly(rig, max_steps, calls):
    counter = agent("counter", output_schema_json=COUNT, limits={"max_steps": max_steps})
    run = await rig.play([counter], lambda _: "[" * 5000)
    assert (run.state, run.error.reason, run.output) == (RUN_STATE_FAILED, "OUTPUT_INVALID", "")
    assert len(rig.provider.requests) == calls


async def test_input_is_held_to_its_schema(rig):
    assert (await rig.play([agent("typed", input_schema_json=COUNT)], ["ok"], '{"count": 1}')).output == "ok"
    with refused("INVALID_ARGUMENT", "count"):
        await rig.follow("typed", "{}")


async def test_a_loop_ends_at_its_step_limit(rig):
    run = await rig.play([agent("endless", tools=["calculator"], limits={"max_steps": 3})], lambda _: SUM)
    assert (run.error.reason, len(rig.provider.requests)) == ("STEP_LIMIT", 3)
