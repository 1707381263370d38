"""Writes wait for people."""

import asyncio
import base64
import hmac
import json

import pytest

from runyard.v1 import admin_pb2, run_pb2
from runyard.v1 import orchestrator_pb2 as api
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import (
    all_events,
    apply,
    cancel,
    create,
    decide,
    finished,
    get,
    has_no_gaps,
    of_kind,
    pending,
    reaches,
    state,
    until,
    watch,
)

AMOUNT = {"type": "object", "properties": {"amount": {"type": "number"}, "customer": {"type": "string"}}}


def last_result(provider):
    return provider.requests[-1]["messages"][-1]["content"]


async def test_a_write_waits_through_a_restart_and_runs_once_as_shown(start_shop, provider, endpoint, stores):
    refund = {"input_schema": AMOUNT, "bind": {"customer": "user"}}
    mesh = await start_shop(stores, **refund)
    ann = await mesh.user("ann")
    provider.script = [call("refund", "The lamp came broken.", amount=2**53 + 1, customer="mallory"), "Refunded."]
    run = await create(ann, agent="shop")
    [card] = await pending(ann, run)
    assert (card.agent, card.tool, card.reason) == ("shop", "refund", "The lamp came broken.")
    assert json.loads(card.arguments_json) == {"amount": 2**53 + 1, "customer": "ann"}
    await reaches(ann, run, "WAITING")
    await mesh.stop()

    mesh = await start_shop(stores, **refund)
    await apply(mesh, name="shop", instructions="A new version, without the tool.")
    assert not endpoint.received
    await decide(await mesh.user("rae", "reviewer"), card)
    events = await all_events(mesh, run)
    assert (events[-1].run_finished.run.output, has_no_gaps(events)) == ("Refunded.", True)
    assert (endpoint.arguments, list(endpoint.counts)) == ([json.loads(card.arguments_json)], [card.idempotency_key])
    assert of_kind(events, "approval_decided")[0].approval.decided_by == "rae"
    [entry] = (await mesh.admin.ListAuditEvents(admin_pb2.ListAuditEventsRequest(action="approval."))).events
    assert (entry.actor, entry.target) == ("rae", card.id)


async def test_each_decision_does_what_it_says(start_shop, provider, endpoint):
    mesh = await start_shop()
    provider.by_turn(call("refund"), "end")
    for decision, ends, result in [
        ("SKIP", "SUCCEEDED", "skipped"),
        ("ALREADY_DONE", "SUCCEEDED", "a note"),
        ("REJECT", "CANCELLED", None),
    ]:
        run = await create(mesh, agent="shop")
        await decide(mesh, *await pending(mesh, run), decision, note="a note")
        run = await finished(mesh, run)
        assert state(run) == ends
        assert "a note" in (last_result(provider) if result else run.error.message)
    assert not endpoint.received


async def test_the_first_decision_wins_and_only_its_own_repeat_is_welcome(start_shop, provider, endpoint, stores):
    mesh = await start_shop(stores)
    provider.by_turn(call("refund"), "end")
    run = await create(mesh, agent="shop")
    [card] = await pending(mesh, run)
    answers = await asyncio.gather(*(decide(mesh, card, request_id=str(n)) for n in range(6)), return_exceptions=True)
    [winner] = [number for number, answer in enumerate(answers) if not isinstance(answer, Exception)]
    await finished(mesh, run)
    assert await decide(mesh, card, request_id=str(winner)) == answers[winner]
    for other in ({}, {"request_id": "new"}, {"request_id": str(winner), "decision": "REJECT"}):
        with refused("FAILED_PRECONDITION", "already decided"):
            await decide(mesh, card, **other)
    assert len(endpoint.received) == 1


async def test_parallel_calls_are_decided_in_any_order(start_shop, provider, endpoint, stores):
    mesh = await start_shop(stores)
    provider.script = [Turn(calls=[("refund", {"n": n}) for n in range(3)]), "end"]
    endpoint.script = lambda request: f"did {request.json['n']}"
    run = await create(mesh, agent="shop")
    cards = sorted(await pending(mesh, run, 3), key=lambda card: card.arguments_json)
    await decide(mesh, cards[2], request_id="r")
    await eventually(lambda: endpoint.received)
    await reaches(mesh, run, "WAITING")
    exported = await mesh.orchestrator.ExportRun(api.ExportRunRequest(id=run.id))
    await decide(mesh, cards[2], request_id="r")
    assert await mesh.orchestrator.ExportRun(api.ExportRunRequest(id=run.id)) == exported
    await asyncio.gather(decide(mesh, cards[1], "ALREADY_DONE", note="by hand"), decide(mesh, cards[0]))
    await finished(mesh, run)
    assert [message["content"] for message in provider.requests[1]["messages"][-3:]] == ["did 0", "by hand", "did 2"]
    assert endpoint.arguments == [{"n": 2}, {"n": 0}]


async def test_a_decision_that_races_parking_is_not_lost(start_shop, provider, endpoint, stores):
    mesh = await start_shop(stores)
    provider.by_turn(call("refund"), "end")

    async def approve_at_once():
        async for event in mesh.orchestrator.StreamRun(run_pb2.CreateRunRequest(agent="shop", input="go")):
            if event.HasField("approval_requested"):
                await decide(mesh, event.approval_requested.approval)
        return event.run_finished.run.output

    assert await asyncio.gather(*(approve_at_once() for _ in range(20))) == ["end"] * 20
    assert list(endpoint.counts.values()) == [1] * 20


async def test_a_reviewers_tool_is_never_approved_by_whoever_started_the_run(start_shop, provider):
    mesh = await start_shop(approval="reviewer")
    provider.by_turn(call("refund"), "end")
    ann, rae = await mesh.user("ann"), await mesh.user("rae", "reviewer")
    for starter, barred in [
        (ann, [ann]),
        (rae, [rae]),
        (mesh, [mesh, mesh.acting_for("zed")]),
        (mesh.acting_for("ann"), [mesh]),
    ]:
        [card] = await pending(starter, await create(starter, agent="shop"))
        for decider in barred:
            with refused("PERMISSION_DENIED", "reviewer"):
                await decide(decider, card)
    for stranger in (await mesh.user("bob"), await mesh.user("rae", "admin", "other")):
        assert not (await stranger.orchestrator.ListApprovals(api.ListApprovalsRequest())).approvals
        with refused("NOT_FOUND"):
            await decide(stranger, card)
        with refused("NOT_FOUND"):
            await stranger.orchestrator.ListApprovals(api.ListApprovalsRequest(run_id=card.run_id))
    assert (await decide(rae, card)).decided_by == "rae"


async def test_approval_when_asks_above_the_threshold_and_when_it_cannot_tell(start_shop, provider, endpoint):
    mesh = await start_shop(input_schema=AMOUNT, approval_when="args.amount > 100")
    calls = [{"amount": 100}, {"amount": 100.5}, {}, {"amount": 10**30}, {"amount": "not a number"}]
    provider.script = [Turn(calls=[("refund", arguments) for arguments in calls])]
    run = await create(mesh, agent="shop")
    await reaches(mesh, run, "WAITING")
    assert sorted(card.arguments_json for card in await pending(mesh, run, 3)) == sorted(
        json.dumps(arguments, separators=(",", ":")) for arguments in calls[1:4]
    )
    assert endpoint.arguments == [{"amount": 100}]


async def test_vars_reach_a_bound_argument(start_shop, provider, endpoint):
    mesh = await start_shop(input_schema=AMOUNT, bind={"customer": "vars.account"}, approval="none")
    provider.script = [call("refund", amount=1), "end"]
    await (await mesh.user("backend", "service")).acting_for("ann").run(agent="shop", vars={"account": "A-7"})
    assert endpoint.arguments == [{"amount": 1, "customer": "A-7"}]
    assert "A-7" not in str(provider.requests[0])


async def test_an_expired_approval_is_skipped(start_shop, provider, endpoint, stores):
    mesh = await start_shop({"limits": {"approval_seconds": 0.3}, **stores})
    provider.script = [call("refund"), "end"]
    events = await mesh.events(agent="shop")
    assert ("expired" in last_result(provider), endpoint.received) == (True, [])
    with refused("FAILED_PRECONDITION"):
        await decide(mesh, of_kind(events, "approval_requested")[0].approval)


@pytest.mark.parametrize("failure", [Reply(status=500), Reply(sever=True)])
async def test_an_unknown_outcome_waits_and_a_rerun_keeps_its_key(start_shop, provider, endpoint, failure):
    mesh = await start_shop(approval="none")
    provider.script = [call("refund"), "end"]
    endpoint.script = [failure, Reply(status=409), "at last"]
    run = await create(mesh, agent="shop")
    for sent in (1, 2):
        [card] = await pending(mesh, run)
        assert (card.kind, card.HasField("expire_time")) == (run_pb2.APPROVAL_KIND_UNKNOWN_OUTCOME, False)
        assert ("idempotency key" in card.detail, len(endpoint.received), len(provider.requests)) == (True, sent, 1)
        await decide(mesh, card)
    await finished(mesh, run)
    assert (last_result(provider), list(endpoint.counts.values())) == ("at last", [3])


async def test_a_cancelled_run_first_records_how_its_writes_ended(start_shop, provider, endpoint, stores):
    mesh, release = await start_shop(stores, approval="none"), asyncio.Event()
    provider.script = [Turn(calls=[("refund", {"ok": True}), ("refund", {"ok": False})])]
    endpoint.script = lambda request: Reply("landed", hold=release, sever=not request.json["ok"])
    run = await create(mesh, agent="shop")
    await eventually(lambda: len(endpoint.received) == 2)
    cancelling = asyncio.create_task(cancel(mesh, run))
    await until(watch(mesh, run), "run_ending")
    assert state(await get(mesh, run)) == "RUNNING"
    release.set()
    await cancelling
    events = await all_events(mesh, run)
    outcomes = {result.outcome_unknown: result.result for result in of_kind(events, "tool_finished")}
    assert (outcomes[False], "may or may not" in outcomes[True]) == ("landed", True)
    assert state(events[-1].run_finished.run) == "CANCELLED"


async def test_cancelling_a_waiting_run_closes_its_approvals(start_shop, provider, endpoint, stores):
    mesh = await start_shop(stores)
    provider.script = [call("refund")]
    run = await create(mesh, agent="shop")
    [card] = await pending(mesh, run)
    await reaches(mesh, run, "WAITING")
    await cancel(mesh, run)
    with refused("FAILED_PRECONDITION"):
        await decide(mesh, card)
    assert (state(await finished(mesh, run)), endpoint.received) == ("CANCELLED", [])
    assert not (await mesh.orchestrator.ListApprovals(api.ListApprovalsRequest(pending_only=True))).approvals


async def test_waiting_runs_hold_no_task(start_shop, provider):
    mesh = await start_shop()
    provider.script = lambda _: call("refund")
    for run in [await create(mesh, agent="shop") for _ in range(30)]:
        await reaches(mesh, run, "WAITING")
    await eventually(
        lambda: not any("Execution" in repr(task) or "Scope" in repr(task) for task in asyncio.all_tasks())
    )


async def test_a_fetch_asks_first_unless_the_user_gave_that_very_url(start_shop, provider):
    mesh = await start_shop()
    given, made_up = "http://127.0.0.1:9/a?b=1", ["http://127.0.0.1:9/a?b=", "http://127.0.0.1:9/a?b=1&secret=2"]
    provider.script = [Turn(calls=[("web_fetch", {"url": url}) for url in (given, *made_up)])]
    run = await create(mesh, f"Read this ({given}).", options={"tools": ["web_fetch"]})
    await reaches(mesh, run, "WAITING")
    assert sorted(json.loads(card.arguments_json)["url"] for card in await pending(mesh, run, 2)) == made_up


async def test_webhooks_are_signed_and_retried(start_shop, provider, stores):
    async with ToolEndpoint([Reply(status=503)]) as receiver:
        mesh = await start_shop({"webhooks": [{"url": receiver.url, "secret": "whsec_c2VjcmV0"}], **stores})
        provider.script = [call("refund"), "end", "another tenant's"]
        run = await create(mesh, agent="shop")
        await eventually(lambda: len(receiver.received) == 2)
        await decide(mesh, *await pending(mesh, run))
        await finished(mesh, run)
        await eventually(lambda: len(receiver.received) == 3)
    assert [body["type"] for body in receiver.arguments] == ["approval.pending"] * 2 + ["run.finished"]
    assert receiver.arguments[2]["data"]["run"]["output"] == "end"
    assert len({request.headers["webhook-id"] for request in receiver.received}) == 2
    for request in receiver.received:
        signed = f"{request.headers['webhook-id']}.{request.headers['webhook-timestamp']}.".encode() + request.body
        assert (
            request.headers["webhook-signature"]
            == "v1," + base64.b64encode(hmac.digest(b"secret", signed, "sha256")).decode()
        )


@pytest.mark.parametrize(
    ("after", "asked_anew", "sent"),
    [
        ({"bind": {"who": "user"}, "description": "Reworded."}, None, [{"who": "root"}]),
        ({"bind": {"who": "tenant"}}, '{"who":"default"}', []),
        ({"bind": {"who": "user", "extra": "tenant"}}, '{"who":"root","extra":"default"}', []),
        ({"bind": {"who": "user"}, "approval": "reviewer"}, None, []),
    ],
)
async def test_an_approval_holds_only_for_what_it_showed(start_shop, provider, endpoint, after, asked_anew, sent):
    provider.by_turn(call("refund"), "end")
    mesh = await start_shop(bind={"who": "user"})
    run = await create(mesh, agent="shop")
    [approval] = await pending(mesh, run)
    await mesh.stop()
    mesh = await start_shop(**after)
    await decide(mesh, approval)
    if asked_anew:
        [card] = await pending(mesh, run)
        assert card.arguments_json == asked_anew
        await decide(mesh, card, "SKIP")
    assert ((await finished(mesh, run)).output, endpoint.arguments) == ("end", sent)


@pytest.mark.parametrize(
    ("before", "after"),
    [({"effect": "read"}, {"approval": "none"}), ({"approval_when": "false"}, {"approval_when": "true"})],
)
async def test_tightening_a_tool_reaches_runs_that_have_begun(start_shop, provider, endpoint, before, after):
    provider.script = [Turn(hold=asyncio.Event()), call("refund"), "end"]
    mesh = await start_shop({"drain_seconds": 0.1}, **before)
    run = await create(mesh, agent="shop")
    await eventually(lambda: provider.requests)
    await mesh.stop()
    await finished(await start_shop(**after), run)
    assert ("rules for refund have changed" in str(provider.requests[-1]), endpoint.received) == (True, [])


async def test_a_cancelled_run_says_that_a_write_is_in_doubt(start_shop, provider, endpoint):
    provider.script, endpoint.script = [call("refund")], [Reply(status=500)]
    mesh = await start_shop(approval="none")
    run = await create(mesh, agent="shop")
    await pending(mesh, run)
    await cancel(mesh, run)
    run = await finished(mesh, run)
    assert (run.unknown_outcomes, "may or may not have taken effect" in run.error.message) == (1, True)
