"""Tokens that come with a run, or as the answer to its wait."""

import json
import logging
import sqlite3

import pytest

from runyard.v1 import admin_pb2, memory_pb2, run_pb2
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1.message_pb2 import WAIT_KIND_SIGN_IN
from tests.credentials.issuer import results, tokens_sent
from tests.support.collector import Collector
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.mesh import eventually, refused
from tests.support.provider import call
from tests.support.runs import (
    all_events,
    answer,
    cancel,
    create,
    decide,
    finished,
    get,
    has_no_gaps,
    of_kind,
    open_waits,
    pending,
    state,
)

CALLER = {"kind": "caller"}


def kept_tokens(mesh):
    with sqlite3.connect(mesh.settings.data_dir / "runyard.db") as database:
        return database.execute("SELECT count(*) FROM run_tokens").fetchone()[0]


async def test_a_refused_token_is_a_wait_and_then_the_same_call_under_the_same_approval(start_shop, shop, stores):
    mesh = await start_shop(CALLER, approval="owner", **stores)
    ann = await mesh.user("ann")
    run = await create(ann, agent="clerk", credentials={"shop": "stale-1"})
    await decide(ann, *await pending(ann, run))
    [wait] = await eventually(lambda: sign_ins(ann, run))
    assert (wait.name, wait.url) == ("shop", "")
    for bad in (7, "", "two words", "caf\xe9"):
        with refused("INVALID_ARGUMENT", "BAD_TOKEN"):
            await answer(ann, wait, bad)
    assert (await answer(ann, wait, "Bearer good-2\n", request_id="a")).answer_json == ""
    await answer(ann, wait, "good-2", request_id="a")
    with refused("FAILED_PRECONDITION"):
        await answer(ann, wait, "good-3")
    assert await results(ann, run) == ["paid with [hidden]"]
    assert tokens_sent(shop) == ["stale-1", "good-2"]
    assert list(shop.counts.values()) == [2]
    assert len(of_kind(await all_events(ann, run), "approval_requested")) == 1


async def sign_ins(user, run):
    return [wait for wait in (await get(user, run)).waits if wait.kind == WAIT_KIND_SIGN_IN]


async def test_only_the_owner_sees_or_answers_and_one_answer_wakes_all_their_runs(start_shop, shop):
    mesh = await start_shop(CALLER)
    ann, bob = await mesh.user("ann"), await mesh.user("bob")
    first, second, bobs = [await create(user, agent="clerk") for user in (ann, ann, bob)]
    [wait], _, [bobs_wait] = [await open_waits(*each) for each in ((ann, first), (ann, second), (bob, bobs))]
    assert not (await get(mesh, first)).waits
    for other in (mesh, bob):
        with refused("NOT_FOUND"):
            await answer(other, wait, "good-other")
    await answer(ann, wait, "good-ann")
    assert [state(await finished(ann, run)) for run in (first, second)] == ["SUCCEEDED"] * 2
    exported = await mesh.orchestrator.ExportRun(api.ExportRunRequest(id=first.id))
    for seen in (await all_events(mesh, first), exported.events):
        assert has_no_gaps(seen)
        assert not any(event.HasField("wait") or event.HasField("wait_opened") for event in seen)
    assert sum(event.HasField("wait") for event in await all_events(ann, first)) == 2
    await answer(bob, bobs_wait, "good-bob", is_error=True)
    assert await results(bob, bobs) == [
        "The call did not run. It needed this first: Give a token for shop. The user declined."
    ]
    assert tokens_sent(shop) == ["good-ann"] * 2


async def test_a_retry_with_a_fresher_token_is_the_same_run_and_tokens_go_with_its_end(start_shop, shop):
    mesh = await start_shop(CALLER)
    run = await create(mesh, agent="clerk", request_id="r", credentials={"shop": "stale-1"})
    [wait] = await open_waits(mesh, run)
    assert (await create(mesh, agent="clerk", request_id="r", credentials={"shop": "stale-1"})).waits == [wait]
    assert (await create(mesh, agent="clerk", request_id="r", credentials={"shop": "good-2"})).id == run.id
    assert state(await finished(mesh, run)) == "SUCCEEDED"
    assert (await create(mesh, agent="clerk", request_id="r", credentials={"shop": "good-3"})).id == run.id
    await open_waits(mesh, other := await create(mesh, agent="clerk", credentials={"shop": "stale-4"}))
    assert kept_tokens(mesh) == 1
    await cancel(mesh, other)
    await finished(mesh, other)
    assert (kept_tokens(mesh), tokens_sent(shop)) == (0, ["stale-1", "good-2", "stale-4"])
    with refused("INVALID_ARGUMENT", "UNKNOWN_CREDENTIAL", "shop"):
        await create(mesh, agent="clerk", credentials={"shopp": "good-5"})


async def test_a_401_never_settles_an_earlier_unknown_attempt(start_shop, shop):
    mesh = await start_shop(CALLER)
    shop.script = [Reply(status=500), Reply(status=401), Reply(status=404)]
    run = await create(mesh, agent="clerk", credentials={"shop": "good-1"})
    await decide(mesh, *await pending(mesh, run))
    await answer(mesh, *await eventually(lambda: sign_ins(mesh, run)), "good-2")
    [card] = await pending(mesh, run)
    assert card.kind == run_pb2.APPROVAL_KIND_UNKNOWN_OUTCOME
    assert list(shop.counts.values()) == [3]


async def test_a_token_follows_no_redirect_and_serves_no_replay(start_shop, shop):
    mesh = await start_shop({"kind": "caller", "header": "X-Api-Key", "scheme": ""})
    async with ToolEndpoint() as elsewhere:
        shop.script = [Reply(status=307, headers={"location": elsewhere.url}), "paid"]
        run = await create(mesh, agent="clerk", credentials={"shop": "good-1"})
        await eventually(lambda: shop.received)
        replay = await mesh.orchestrator.ReplayRun(api.ReplayRunRequest(id=run.id, live_tools=True))
        await open_waits(mesh, replay)
        assert not elsewhere.received
    assert [request.headers["x-api-key"] for request in shop.received] == ["good-1"]


@pytest.mark.parametrize("kind", ["caller", "oauth"])
async def test_a_planted_token_is_found_nowhere(start_shop, shop, issuer, provider, caplog, monkeypatch, kind):
    """The tools echo it: the one that it is sent to, in a refusal and a result, and one that it is not."""
    caplog.set_level(logging.DEBUG)
    planted = ["stale/PLANTED+1", "good/PLANTED+2"]
    async with ToolEndpoint() as hook, ToolEndpoint(lambda _: {"log": planted[1]}) as logs, Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        credential = CALLER if kind == "caller" else issuer.client(kind="oauth")
        webhooks = [{"url": hook.url, "secret": "signing"}]
        mesh = await start_shop(credential, logs.tool("logs", effect="read"), approval="owner", webhooks=webhooks)
        provider.by_turn(call("refund"), call("logs") if kind == "caller" else "done", "done")
        ann = await mesh.user("ann")
        run = await create(ann, agent="clerk", request_id="r", credentials={"shop": planted[0]})
        await decide(ann, *await pending(ann, run))
        [wait] = await eventually(lambda: sign_ins(ann, run))
        files = [file.read_bytes() for file in mesh.settings.data_dir.glob("runyard.db*")]
        shown = [await answer(ann, wait, planted[1]) if kind == "caller" else await issuer.sign_in(ann)]
        assert (await results(ann, run))[0] == "paid with [hidden]"
        await eventually(lambda: any(each.json["type"] == "run.finished" for each in hook.received))
        shown += [
            await ann.orchestrator.ExportRun(api.ExportRunRequest(id=run.id)),
            await ann.orchestrator.ListApprovals(api.ListApprovalsRequest()),
            await ann.memory.GetConversation(memory_pb2.GetConversationRequest(id=run.conversation_id)),
            await mesh.admin.ListAuditEvents(admin_pb2.ListAuditEventsRequest()),
        ]
        files += [file.read_bytes() for file in mesh.settings.data_dir.glob("runyard.db*")]
        await mesh.stop()
    places = {
        "database": b"".join(files).decode("latin-1"),
        "API": str(shown),
        "log": str([vars(record) for record in caplog.records]),
        "trace": str(collector.spans),
        "webhook": str([each.body for each in hook.received]),
        "model": json.dumps(provider.requests),
        "other tool": str(logs.received),
    }
    assert all(run.id in places[name] for name in ("database", "API", "log", "webhook"))
    assert "execute_tool refund" in places["trace"]
    assert tokens_sent(shop) == [planted[0], issuer.issued[0] if kind == "oauth" else planted[1]]
    secrets = ["PLANTED", "client-s3cret", *issuer.issued]
    assert [(name, secret) for name, text in places.items() for secret in secrets if secret in text] == []
