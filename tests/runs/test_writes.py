"""No road leads to a write being repeated: not the model, a failed member, an unknown outcome or a stale approval."""

import asyncio

import pytest

from runyard.ext import Extension, MemberFailed, RunFailed, strategy
from runyard.v1.agents_pb2 import ApplyRequest
from runyard.v1.message_pb2 import ToolCall
from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME
from tests.strategies.scenarios import agent, by_agent, make_plan, speaker, step
from tests.support.endpoint import Reply
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import (
    all_events,
    answer,
    apply,
    cancel,
    create,
    decide,
    finished,
    of_kind,
    open_waits,
    pending,
    results_in,
    state,
    steer,
)

AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}}}


async def team(mesh, *agents):
    await mesh.agents.Apply(ApplyRequest(agents=agents))


@pytest.mark.parametrize("approval", ["none", "owner"])
@pytest.mark.parametrize(
    ("fields", "last"),
    [
        ({"tools": ["refund"]}, call("refund")),
        ({"members": ["shop"]}, call("shop", input="pay")),
        ({"tools": ["refund"], "strategy": "plan"}, make_plan(step("pay", "refund"))),
        ({"tools": ["refund"], "strategy": "auto"}, make_plan(step("pay", "refund"))),
    ],
)
async def test_a_write_asked_for_at_the_last_step_is_not_made(start_shop, provider, endpoint, approval, fields, last):
    mesh = await start_shop(approval=approval)
    await apply(mesh, name="brief", limits={"max_steps": 1}, **fields)
    provider.script = [last]
    run = await mesh.run(agent="brief")
    assert (run.error.reason, endpoint.received) == ("STEP_LIMIT", [])


async def test_a_graph_is_not_bound_by_its_model_steps(start_shop, endpoint):
    mesh = await start_shop(approval="none")
    nodes = [{"id": name, "tool": "refund"} for name in "ab"]
    graph = {"nodes": nodes, "edges": [{"from": "a", "to": "b"}]}
    await apply(mesh, name="flow", strategy="graph", tools=["refund"], graph=graph, limits={"max_steps": 1})
    assert (state(await mesh.run(agent="flow")), len(endpoint.received)) == ("SUCCEEDED", 2)


async def test_identical_writes_in_one_response_are_sent_once(start_shop, provider, endpoint):
    mesh = await start_shop(approval="none", input_schema=AMOUNT)
    same = ['{"amount": 5, "to": "a"}', '{"to":"a","amount":5.0}', '{"amount": "5", "to": "a"}']
    again = call("refund", amount=5, to="a")
    provider.script = [Turn(calls=[("refund", each) for each in (*same, '{"amount": 6}')]), again, "end"]
    await mesh.run(agent="shop")
    # The third is the model's second thought, after it had seen the success.
    assert sorted(arguments["amount"] for arguments in endpoint.arguments) == [5, 5, 6]
    *alike, other = ("only once" in result for result in results_in(provider.requests[1]))
    assert (sorted(alike), other) == ([False, True, True], False)


@pytest.mark.parametrize("approval", ["none", "owner"])
async def test_members_side_by_side_make_a_write_once_unless_one_asks_again_knowing(
    start_shop, provider, endpoint, approval
):
    mesh, paid = await start_shop(approval=approval), asyncio.Event()
    names, refund = ["quick", "level", "slow"], call("refund", amount=1)
    members = [agent(name, tools=["refund"]) for name in names]
    await team(mesh, *members, agent("all", strategy="parallel", members=names))
    endpoint.script = ["receipt 77"]

    def report(body):
        paid.set()
        return results_in(body)[-1]

    async def script(body):
        # Its context is older than the write, and its response newer.
        if speaker(body) == "slow" and approval == "none":
            await paid.wait()
        return by_agent(slow=[refund, refund, report], others=[refund, report])(body)

    provider.script = script
    run = await create(mesh, agent="all")
    for _ in range(2 * (approval == "owner")):
        [wait] = await open_waits(mesh, run)
        await decide(mesh, wait)
    output = (await finished(mesh, run)).output
    assert (len(endpoint.received), output.count("receipt 77")) == (2, 2)


@pytest.mark.parametrize("decision", ["APPROVE", "ALREADY_DONE"])
async def test_a_callers_tool_of_unknown_outcome_needs_a_person_the_next_time(start_shop, provider, decision):
    mesh, charge = await start_shop(), call("charge", amount=1)
    provider.script = [charge, charge, charge, "end"]
    run = await create(mesh, caller_tools=[{"name": "charge"}])
    await open_waits(mesh, run)
    await steer(mesh, run, "Hurry.")
    [card] = await pending(mesh, run)
    assert card.kind == APPROVAL_KIND_UNKNOWN_OUTCOME
    await decide(mesh, card, decision)
    # Once it is settled, the same call is a new one.
    for _ in range(2 if decision == "APPROVE" else 1):
        await answer(mesh, *await open_waits(mesh, run), "charged")
    ended = await finished(mesh, run)
    assert (ended.output, ended.unknown_outcomes) == ("end", 0)


async def test_identical_writes_in_one_plan_are_sent_once(start_shop, provider, endpoint):
    mesh = await start_shop(approval="none")
    await apply(mesh, name="planner", strategy="plan", tools=["refund"])
    provider.script = [make_plan(step("a", "refund"), step("b", "refund"), step("c", "refund", ["a"])), "end"]
    assert ((await mesh.run(agent="planner")).output, len(endpoint.received)) == ("end", 1)


async def test_a_write_asked_for_both_outright_and_in_a_plan_is_sent_once(start_shop, provider, endpoint):
    mesh = await start_shop(approval="none")
    await apply(mesh, name="either", strategy="auto", tools=["refund"])
    provider.script = [Turn(calls=[("refund", {}), *make_plan(step("a", "refund")).calls]), "end"]
    assert ((await mesh.run(agent="either")).output, len(endpoint.received)) == ("end", 1)


async def test_a_strategy_may_make_its_models_call_again(start_shop, provider, endpoint):
    @strategy
    async def insists(run):
        calls = (await run.model("1", await run.context(), tools=run.tool_definitions)).tool_calls
        return [(await run.tools(key, calls))[0].result for key in "ab"][-1]

    mesh = await start_shop({"extensions": [Extension("test", strategies=[insists])]}, approval="none")
    await apply(mesh, name="insists", strategy="insists", tools=["refund"])
    provider.script, endpoint.script = [call("refund")], [Reply(status=409), "receipt"]
    assert (await mesh.run(agent="insists")).output == "receipt"


@pytest.mark.parametrize("how", ["same run", "next run", "cancelled run"])
async def test_a_write_of_unknown_outcome_needs_a_person_when_it_is_asked_for_again(
    start_shop, provider, endpoint, stores, how
):
    mesh = await start_shop(stores, approval="none")
    endpoint.script = [Reply(status=503)]
    refund = call("refund", amount=1)
    provider.script = [refund, *["sorry"] * (how == "next run"), refund, "end", refund, "end"]
    run = await create(mesh, agent="shop", conversation_id="c")
    [first] = await pending(mesh, run)
    await (cancel(mesh, run) if how == "cancelled run" else decide(mesh, first, "SKIP"))
    if how != "same run":
        assert (await finished(mesh, run)).unknown_outcomes == 1
        run = await create(mesh, agent="shop", conversation_id="c")
    [card] = await pending(mesh, run)
    assert (card.kind, card.idempotency_key) == (APPROVAL_KIND_UNKNOWN_OUTCOME, first.idempotency_key)
    assert len(endpoint.received) == 1
    await decide(mesh, card)
    assert ((await finished(mesh, run)).unknown_outcomes, endpoint.counts) == (0, {first.idempotency_key: 2})
    # Once it is settled, the same write is a new one.
    assert state(await mesh.run(agent="shop", conversation_id="c")) == "SUCCEEDED"
    assert sorted(endpoint.counts.values()) == [1, 2]


async def test_doubt_stays_within_its_conversation_and_its_arguments(start_shop, provider, endpoint):
    mesh = await start_shop(approval="none")
    endpoint.script = [Reply(status=503)]
    provider.script = [call("refund", amount=1), call("refund", amount=2), "end", call("refund", amount=1), "end"]
    run = await create(mesh, agent="shop")
    await decide(mesh, *await pending(mesh, run), "SKIP")
    assert [(await finished(mesh, run)).output, (await mesh.run(agent="shop")).output] == ["end", "end"]


@pytest.mark.parametrize("last", [Turn(status=400), "I did nothing."])
async def test_a_members_writes_are_told_to_its_caller_and_to_itself_next_time(start_shop, provider, endpoint, last):
    mesh = await start_shop(approval="none")
    await team(mesh, agent("clerk", tools=["refund"]), agent("desk", strategy="sequential", members=["clerk"]))
    await team(mesh, agent("boss", members=["desk"]))
    endpoint.script = ["receipt 77"]
    provider.script = by_agent(
        boss=[call("desk", input="pay"), call("desk", input="pay"), "end"],
        clerk=lambda body: last if "receipt 77" in str(body) else call("refund", amount=1),
    )
    await mesh.run(agent="boss")
    heard = results_in([body for body in provider.requests if speaker(body) == "boss"][1])
    assert ('refund {"amount":1}: receipt 77' in heard[0], len(endpoint.received)) == (True, 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"strategy": "plan", "tools": ["refund"]},
        {"members": ["clerk"]},
        {"strategy": "sequential", "members": ["clerk"]},
    ],
)
async def test_the_next_run_knows_of_the_writes_of_one_that_failed(start_shop, provider, endpoint, fields):
    mesh = await start_shop(approval="none")
    await team(mesh, agent("clerk", tools=["refund"]), agent("boss", **fields))
    endpoint.script = ["receipt 77"]
    first = make_plan(step("pay", "refund")) if "tools" in fields else call("clerk", input="pay")
    provider.script = by_agent(boss=[first, Turn(status=400)], clerk=[call("refund"), Turn(status=400)])
    assert state(await mesh.run(agent="boss", conversation_id="c")) == "FAILED"
    provider.script = ["ok"]
    await mesh.run("go on", agent="boss", conversation_id="c")
    assert "receipt 77" in str(provider.requests[-1])


async def waiting_for_approval(start_shop, provider, **agent_fields):
    provider.by_turn(call("refund"), "end")
    mesh = await start_shop({"models": {"default": ["mock/model"], "smart": ["mock/model"]}})
    await apply(mesh, name="careful", tools=["refund"], **agent_fields)
    run = await create(mesh, agent="careful")
    [card] = await pending(mesh, run)
    await mesh.stop()
    return run, card


async def test_an_approval_is_withdrawn_and_asked_anew_when_its_tool_moves(start_shop, provider, endpoint):
    run, card = await waiting_for_approval(start_shop, provider)
    mesh = await start_shop(url=f"{endpoint.url}/elsewhere")

    async def another():
        return [each for each in await pending(mesh, run) if each.id != card.id]

    [anew] = await eventually(another)
    assert (card.address.endswith("/refund"), anew.address.endswith("/elsewhere")) == (True, True)
    with refused("FAILED_PRECONDITION", "withdrawn"):
        await decide(mesh, card)
    await decide(mesh, anew)
    await finished(mesh, run)
    assert [request.path for request in endpoint.received] == ["/elsewhere"]


@pytest.mark.parametrize("decided_first", [False, True])
async def test_an_approval_is_withdrawn_when_its_model_is_gone(
    start_mesh, start_shop, provider, endpoint, decided_first
):
    run, card = await waiting_for_approval(start_shop, provider, model=["smart"])
    # A one-off mesh does not look for stale cards, so there the decision comes first.
    mesh = await start_mesh(**provider.settings, tools={"http": [endpoint.tool()]}, one_off=decided_first)
    if decided_first:
        await decide(mesh, card)
    assert ((await finished(mesh, run)).error.reason, endpoint.received) == ("UNKNOWN_MODEL", [])


async def test_an_approval_is_withdrawn_when_its_tool_is_gone(start_mesh, start_shop, provider):
    run, _ = await waiting_for_approval(start_shop, provider)
    events = await all_events(await start_mesh(**provider.settings), run)
    assert "withdrawn" in of_kind(events, "approval_decided")[0].approval.note
    assert (events[-1].run_finished.run.output, of_kind(events, "tool_started")) == ("end", [])


async def test_an_approval_is_withdrawn_when_a_branch_beside_it_fails(start_shop, provider, endpoint):
    mesh, release = await start_shop(), asyncio.Event()
    await team(mesh, agent("clerk", tools=["refund"]), agent("broken"))
    await team(mesh, agent("both", strategy="parallel", members=["clerk", "broken"]))

    async def script(body):
        if speaker(body) == "clerk":
            return call("refund")
        await release.wait()
        return Turn(status=400)

    provider.script = script
    run = await create(mesh, agent="both")
    [card] = await pending(mesh, run)
    release.set()
    assert "broken failed" in (await finished(mesh, run)).error.message
    with refused("FAILED_PRECONDITION", "Another branch"):
        await decide(mesh, card)
    assert endpoint.received == []


async def test_a_strategy_may_go_on_after_its_waiting_branch_was_given_up(start_shop, provider, endpoint):
    async def fails():
        raise MemberFailed("BROKEN", "it broke")

    @strategy
    async def hopeful(run):
        try:
            await run.gather(run.tools("pay", [ToolCall(id="1", tool="refund", arguments_json="{}")]), fails())
        except RunFailed as failure:
            return f"{failure.reason}, then {(await run.ask('sure', 'Sure?')).note}"

    mesh = await start_shop({"extensions": [Extension("test", strategies=[hopeful])]})
    await apply(mesh, name="hopeful", strategy="hopeful", tools=["refund"])
    run = await create(mesh, agent="hopeful")

    async def question():
        return [card for card in await pending(mesh, run) if not card.tool]

    await decide(mesh, *await eventually(question), note="yes")
    assert ((await finished(mesh, run)).output, endpoint.received) == ("BROKEN, then yes", [])


async def test_branches_may_each_ask_for_the_context(start_shop, provider):
    @strategy
    async def twice(run):
        async def branch(key):
            return (await run.model(key, await run.context())).text

        return "".join(await run.gather(branch("a"), branch("b")))

    mesh = await start_shop({"extensions": [Extension("test", strategies=[twice])]})
    await apply(mesh, name="twice", strategy="twice")
    provider.script = lambda _: "ok"
    assert (await mesh.run(agent="twice", conversation_id="c")).output == "okok"


async def test_a_recorded_call_is_no_answer_for_other_arguments(start_shop, endpoint):
    def paying(amount):
        @strategy
        async def pays(run):
            await run.tools("pay", [ToolCall(id="1", tool="refund", arguments_json=f'{{"amount": {amount}}}')])
            await run.ask("sure", "Sure?")
            return "paid"

        return {"extensions": [Extension("test", strategies=[pays])]}

    mesh = await start_shop(paying(1), approval="none")
    await apply(mesh, name="pays", strategy="pays", tools=["refund"])
    run = await create(mesh, agent="pays")
    [card] = await pending(mesh, run)
    await mesh.stop()
    mesh = await start_shop(paying(2), approval="none")
    await decide(mesh, card)
    assert ((await finished(mesh, run)).error.reason, endpoint.arguments) == ("STEP_MISMATCH", [{"amount": 1}])
