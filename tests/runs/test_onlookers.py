"""What people learn of a run from outside: its figures, the background of a card, and a deleted conversation."""

import asyncio

import pytest

from runyard.v1 import orchestrator_pb2 as api
from runyard.v1.memory_pb2 import DeleteConversationRequest, GetConversationRequest
from runyard.v1.router_pb2 import GetUsageRequest
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, decide, finished, get, pending

SUM, TASK = call("calculator", expression="6*7"), call("task_create", title="File it")


async def test_a_running_or_cancelled_run_has_its_true_figures(start_mesh, provider):
    provider.script = [SUM, Turn("word " * 200, hold=asyncio.Event())]
    mesh = await start_mesh(**provider.settings)
    run = await create(mesh, "Add")
    await eventually(lambda: len(provider.requests) == 2)
    await asyncio.sleep(0.3)
    for seen in (await get(mesh, run), *(await mesh.orchestrator.ListRuns(api.ListRunsRequest())).runs):
        assert seen.active_time.ToMilliseconds() >= 300
        assert (seen.usage.input_tokens, seen.usage.output_tokens) == (10, 5)
    await mesh.orchestrator.CancelRun(api.CancelRunRequest(id=run.id))
    ended = await finished(mesh, run)
    assert ended.active_time.ToMilliseconds() >= 300

    async def charged():
        [total] = (await mesh.router.GetUsage(GetUsageRequest())).totals
        return total.usage.output_tokens > 5 and [total.usage]

    [usage] = await eventually(charged)
    # Both estimate the call that was cut off, and the run's estimate must not be the lower.
    assert 0 < usage.cost_usd <= ended.usage.cost_usd


async def test_a_reviewer_learns_what_led_to_a_card_and_nothing_after(start_mesh, provider):
    provider.script = [SUM, TASK, SUM, TASK]
    mesh = await start_mesh(**provider.settings)
    await apply(mesh, name="clerk", tools=["calculator", "task_create"])
    ann, rae = await mesh.user("ann"), await mesh.user("rae", "reviewer")
    run = await create(ann, "File the sum", agent="clerk")
    [card] = await pending(ann, run)
    await decide(rae, card)
    await pending(ann, run)
    seen = await rae.orchestrator.GetApprovalBackground(api.GetApprovalBackgroundRequest(id=card.id))
    assert (seen.inputs, [(each.tool, each.result) for each in seen.calls]) == (
        ["File the sum"],
        [("calculator", "42")],
    )
    past = await rae.orchestrator.ListApprovals(api.ListApprovalsRequest(decided_only=True, page_size=1))
    assert [each.id for each in past.approvals] == [card.id]


@pytest.mark.parametrize("earlier_turns", [0, 1])
async def test_an_unfinished_run_does_not_bring_its_conversation_back(start_mesh, provider, stores, earlier_turns):
    provider.script = [*["Hello"] * earlier_turns, TASK, "Filed.", "Afresh."]
    mesh = await start_mesh(**provider.settings, **stores)
    await apply(mesh, name="clerk", tools=["task_create"])
    for _ in range(earlier_turns):
        await mesh.run(conversation_id="talk")
    run = await create(mesh, "File it", agent="clerk", conversation_id="talk")
    [card] = await pending(mesh, run)
    await mesh.memory.DeleteConversation(DeleteConversationRequest(id="talk"))
    await decide(mesh, card)
    assert (await finished(mesh, run)).output == "Filed."
    with refused("NOT_FOUND"):
        await mesh.memory.GetConversation(GetConversationRequest(id="talk"))
    again = await mesh.run(conversation_id="talk")
    assert [turn.run_id for turn in (await mesh.memory.GetConversation(GetConversationRequest(id="talk"))).turns] == [
        again.id
    ]
