"""A replay belongs to whoever started it, and leaves the first run's owner as they were."""

import json

import pytest

from runyard.kit import auth
from runyard.orchestrator.admin import erasure
from runyard.v1 import admin_pb2, memory_pb2, retrieval_pb2, router_pb2
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1.run_pb2 import RUN_PURPOSE_REPLAY
from tests.runs.test_replay import replay
from tests.support.cases import tried
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, decide, finished, get, pending

SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in ("order", "who", "account")}}


@pytest.fixture
async def embeddings():
    async with ScriptedEmbeddings() as scripted:
        yield scripted


async def listed(stubs):
    return [run.id for run in (await stubs.orchestrator.ListRuns(api.ListRunsRequest())).runs]


async def test_an_admins_replay_is_theirs_apart_and_audited(start_shop, provider):
    mesh = await start_shop({"quotas": {"daily_model_calls_per_user": 2}})
    provider.script = lambda _: "ok"
    ann, admin = await mesh.user("ann"), await mesh.user("boss", "admin")
    first = await ann.run(agent="shop", labels={"ticket": "1"})
    replays = [await finished(admin, await replay(admin, first, request_id=each)) for each in "aabc"]
    assert len({run.id for run in replays}) == 3
    assert {(run.user, run.purpose, run.output, len(run.labels)) for run in replays} == {
        ("boss", RUN_PURPOSE_REPLAY, "ok", 0)
    }
    assert await listed(ann) == [first.id]
    with refused("NOT_FOUND"):
        await get(ann, replays[0])
    for stubs, count in ((ann, 1), (admin, 0)):
        assert len((await stubs.memory.ListConversations(memory_pb2.ListConversationsRequest())).conversations) == count
        assert (await stubs.router.GetUsage(router_pb2.GetUsageRequest())).quotas[0].used == count
    assert [row.succeeded for row in (await mesh.orchestrator.GetRunStats(api.GetRunStatsRequest())).stats] == [1]
    audited = (await mesh.admin.ListAuditEvents(admin_pb2.ListAuditEventsRequest(action="run.replay"))).events
    assert [(event.actor, json.loads(event.details_json)["of"]) for event in audited] == [("boss", first.id)] * 3

    demoted = await mesh.user("boss")
    assert await listed(demoted) == []
    with refused("NOT_FOUND"):
        await replay(demoted, replays[0])


async def test_a_tests_runs_are_not_announced(start_shop, provider):
    async with ToolEndpoint() as receiver:
        mesh = await start_shop({"webhooks": [{"url": receiver.url, "secret": "a secret"}]})
        provider.script = lambda _: "ok"
        await tried(mesh, "shop", cases=[{"input": "a case", "contains": ["ok"]}])
        await mesh.run("real work", agent="shop")
        await eventually(lambda: "real work" in str(receiver.arguments))
    assert len(receiver.received) == 1


async def test_a_member_cannot_get_round_their_quota_by_replaying(start_shop, provider):
    mesh = await start_shop({"quotas": {"daily_model_calls_per_user": 2}})
    provider.script = lambda _: "ok"
    ann = await mesh.user("ann")
    first = await ann.run(agent="shop")
    ends = [(await finished(ann, await replay(ann, first))).error.reason for _ in range(2)]
    assert ends == ["", "QUOTA_EXCEEDED"]


async def test_a_live_replays_card_is_the_replayers_and_says_what_was_done(start_shop, provider, endpoint):
    mesh = await start_shop(input_schema=SCHEMA, bind={"who": "user", "account": "vars.account"})
    provider.by_turn(call("refund", order="7"), "done")
    ann = (await mesh.user("backend", "service")).acting_for("ann")
    first = await create(ann, agent="shop", vars={"account": "A1"})
    endpoint.script = ["refund 77"]
    await decide(ann, *await pending(ann, first))
    assert (await finished(ann, first)).started_by == "backend"

    again = await replay(mesh, await finished(mesh, await replay(mesh, first)), live_tools=True)
    [card] = await pending(mesh, again)
    assert not (await ann.orchestrator.ListApprovals(api.ListApprovalsRequest(pending_only=True))).approvals
    assert (card.user, [write.result for write in card.done_before]) == ("root", ["refund 77"])
    assert "already made" in card.detail
    assert "refund 77" in card.detail
    await decide(mesh, card, arguments_json='{"order": "8"}')
    await finished(mesh, again)
    assert endpoint.arguments == [{"order": order, "who": "ann", "account": "A1"} for order in "78"]


async def test_a_replay_reads_what_the_run_could_and_is_blind_to_its_answer(start_shop, provider, embeddings):
    mesh = await start_shop(embeddings.settings(**provider.settings))
    await apply(mesh, name="desk", tools=["memory_*"], context={"use_memory": True, "collections": ["*"]})
    ann = await mesh.user("ann")
    header = retrieval_pb2.DocumentHeader(collection="notes", name="note.txt")
    await ann.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(header=header, data=b"tea is in the tin"))
    await ann.memory.SaveMemory(memory_pb2.SaveMemoryRequest(text="tea with milk"))
    provider.script = ["tea FIRST"]
    first = await ann.run("tea", agent="desk")

    provider.script = [Turn(calls=[("memory_search", {"query": "tea"}), ("memory_save", {"text": "tea NEW"})]), "end"]
    assert (await finished(mesh, await replay(mesh, first, live_tools=True))).output == "end"
    shown = str(provider.requests[-1])
    assert ("in the tin" in shown, shown.count("with milk"), "FIRST" in shown) == (True, 2, False)
    kept = [len((await each.memory.ListMemories(memory_pb2.ListMemoriesRequest())).memories) for each in (ann, mesh)]
    assert kept == [2, 0]


async def test_erasing_the_first_runs_owner_removes_its_replays(start_shop, provider, stores, monkeypatch):
    for module in (auth, erasure):
        monkeypatch.setattr(module, "CACHE_SECONDS", 0)
    mesh = await start_shop(stores)
    provider.script = lambda _: "ok"
    first, own = await (await mesh.user("ann")).run(agent="shop"), await mesh.run(agent="shop")
    again = await finished(mesh, await replay(mesh, first))
    provider.script = [call("refund")]
    await pending(mesh, await replay(mesh, again, live_tools=True))
    assert (await mesh.admin.EraseUser(admin_pb2.EraseUserRequest(user="ann"))).finished
    assert await listed(mesh) == [own.id]
