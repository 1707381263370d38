import asyncio
import json

import pytest

from runyard.orchestrator.strategies.plans import Step
from runyard.v1.run_pb2 import DECISION_SKIP
from tests.strategies.scenarios import SUM, TOOLS, agent, by_agent, last_said, make_plan, step
from tests.support.provider import Turn, steps_taken

BOTH = pytest.mark.parametrize("strategy", ["plan", "auto"])
GOOD = make_plan(step("a", "calculator", expression="6*7"))
FAILING = make_plan(step("a", "calculator", expression="1/0"))


def planner(strategy, **fields):
    return [agent("p", strategy=strategy, tools=TOOLS, **fields)]


def report_in(body):
    return json.loads(last_said(body))


@BOTH
async def test_steps_use_earlier_results(rig, strategy):
    plan = make_plan(step("b", "calculator", expression="{{a}} + 1"), step("a", "calculator", expression="6*7"))
    run = await rig.play(planner(strategy), [plan, "43"])
    assert run.output == "43"
    assert [(shown.id, shown.after) for shown in rig.seen("plan")[0].steps] == [("a", []), ("b", ["a"])]
    assert report_in(rig.provider.requests[1])["b"] == {"status": "done", "result": "43"}


async def test_independent_steps_run_at_once_and_members_get_results(rig):
    both = asyncio.Barrier(2)
    plan = make_plan(step("x"), step("y"), step("z", "helper", ["x", "y"]))

    async def script(body):
        if "Do only this step" in last_said(body):
            await both.wait()
            return f"result {last_said(body)[-2]}"
        return by_agent(p=[plan, "end"], helper="helped")(body)

    await rig.play([agent("helper"), *planner("plan", members=["helper"])], script)
    task = rig.seen("member_started")[0].input
    assert "Do z." in task and "result x" in task and "result y" in task
    assert "".join(delta.text for delta in rig.seen("text_delta")) == "helpedend"


async def test_a_plan_written_as_text_is_taken(rig):
    run = await rig.play(planner("plan"), [f"```json\n{json.dumps(GOOD.calls[0][1])}\n```", "42"])
    assert (run.output, [finished.result for finished in rig.seen("tool_finished")]) == ("42", ["42"])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("Let me think.", "not JSON"),
        (SUM, "only as a step"),
        (Turn("", [("make_plan", {"steps": 3})]), 'not of type "array"'),
        (make_plan(step("a", "calculater")), "did you mean 'calculator'"),
        (make_plan(step("a"), step("a")), "must be unique"),
        (make_plan(step("\ud800/")), "must be unique"),
        (make_plan(step("a", after=["b"])), "needs 'b'"),
        (make_plan(step("a", after=["b"]), step("b", after=["a"])), "wait for each other"),
        (make_plan(*(step(f"s{n}") for n in range(9))), "at most 8 steps"),
    ],
)
async def test_a_malformed_plan_is_repaired(rig, bad, cause):
    run = await rig.play(planner("plan"), [bad, GOOD, "fixed"])
    assert run.output == "fixed"
    assert cause in last_said(rig.provider.requests[1])
    assert len(rig.seen("plan")) == 1


@BOTH
@pytest.mark.parametrize(("turn", "reason"), [(make_plan({}), "PLAN_INVALID"), (FAILING, "PLAN_FAILED")])
async def test_repairs_and_replans_are_bounded(rig, strategy, turn, reason):
    run = await rig.play(planner(strategy), lambda _: turn)
    assert (run.error.reason, len(rig.provider.requests)) == (reason, 3)


@BOTH
async def test_a_new_plan_does_not_repeat_a_write(rig, strategy):
    first = make_plan(
        step("pay", "refund", amount=1), step("a", "calculator", ["pay"], expression="1/0"), step("z", after=["a"])
    )
    second = make_plan(step("again", "refund", amount=1), step("a", "calculator", ["pay"], expression="1"))
    run = await rig.play(planner(strategy), lambda body: [first, second, "paid"][steps_taken(body)])
    assert (run.output, len(rig.seen("plan")), rig.endpoint.arguments) == ("paid", 2, [{"amount": 1}])
    assert '"z":{"status":"not run"}' in last_said(rig.provider.requests[1])


async def test_a_skipped_step_is_told_to_the_model(rig):
    script = by_agent(p=[make_plan(step("pay", "refund")), "I did not pay."])
    run = await rig.play(planner("plan"), script, decision=DECISION_SKIP)
    assert (run.output, rig.endpoint.received) == ("I did not pay.", [])
    assert "a note" in last_said(rig.provider.requests[1])


async def test_auto_pays_nothing_extra_for_a_simple_request(rig):
    rig.provider.script = ["hello", SUM, "42"]
    assert (await rig.follow("adaptive", "First plan, then compare, step by step")).output == "hello"
    assert (await rig.follow("adaptive")).output == "42"
    assert (len(rig.provider.requests), rig.seen("plan")) == (3, [])


@pytest.mark.parametrize(("kind", "expected"), [("number", 42), ("string", "42")])
def test_a_result_takes_the_type_that_the_tool_asks_for(kind, expected):
    pay = Step("pay", "", "refund", ["sum"], {"amount": "{{sum}}", "notes": ["{{ sum }} in all"]})
    schema = json.dumps({"properties": {"amount": {"type": kind}}})
    assert json.loads(pay.filled_arguments({"sum": "42"}, schema)) == {"amount": expected, "notes": ["42 in all"]}
