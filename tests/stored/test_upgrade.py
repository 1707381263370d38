"""Leaving release 0.1.0, which runs here from its own code."""

import asyncio
import base64
import gzip
import hmac
import time
from contextlib import AsyncExitStack

import grpc

from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.v1 import admin_pb2, agents_pb2, memory_pb2, orchestrator_pb2, retrieval_pb2, router_pb2, tool_pb2
from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME
from tests.stored.record import HERE
from tests.stored.world import EMAIL, HOOK_SECRET, SETUP, open_world
from tests.support.mesh import Stubs, eventually, refused
from tests.support.processes import Server
from tests.support.runs import all_events, cancel, create, decide, finished, get, has_no_gaps, pending, reaches, state
from tests.support.servers import psql

PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
ATTACHED = {"attachments": [{"name": "dot.png", "media_type": "image/png", "data": PICTURE}]}
WAITING = {
    "approval": {},
    "unknown": {},
    "member": {"agent": "team"},
    "graph": {"agent": "flow"},
    "plan": {"agent": "planner"},
    "attachment": ATTACHED,
    "redacted": {"options": {"redact_pii": True}},
}
UNDER_WAY = ["model call", "write", "ending", "pending turn"]


def begin(stubs, case, **request):
    return create(stubs, f"Case: {case}. From {EMAIL}", **{"agent": "clerk", "conversation_id": case, **request})


async def stop_runs_everywhere(world, old, memory):
    await old.stubs.agents.Apply(SETUP)
    ann = old.stubs.acting_for("ann")
    await finished(ann, await begin(ann, "plain", conversation_id="earlier", **ATTACHED))
    runs = {case: await begin(ann, case, **WAITING.get(case, {})) for case in [*WAITING, *UNDER_WAY]}
    runs["queued"] = await begin(ann, "queued", conversation_id="approval")
    for case in WAITING:
        await reaches(ann, runs[case], "WAITING")
    await eventually(lambda: world.asked["model call", 1] and world.asked["pending turn", 1])
    await eventually(lambda: world.writes["write"] and world.writes["ending"])
    memory.kill()
    world.memory_is_down.set()
    await reaches(ann, runs["pending turn"], "SUCCEEDED")
    await cancel(ann, runs["ending"])
    assert [state(await get(ann, runs[case])) for case in ("ending", "queued")] == ["RUNNING", "QUEUED"]
    return runs


async def test_runs_stopped_at_every_kind_of_step_finish_with_no_step_repeated(released, stores, start_mesh, tmp_path):
    async with open_world() as world, AsyncExitStack() as stack:
        settings = world.settings | stores
        memory = Server(tmp_path, "memory", env=released, **settings)
        others = ("orchestrator", "router", "tool", "retrieval")
        old = Server(tmp_path, *others, env=released, peers={"memory": memory.address}, **settings)
        memory.settings["peers"] = {"retrieval": old.address}
        await asyncio.gather(stack.enter_async_context(old), stack.enter_async_context(memory))
        runs = await stop_runs_everywhere(world, old, memory)
        cards = {case: (await pending(old.stubs, runs[case]))[0] for case in WAITING}
        old.kill()
        world.go.set()

        mesh = await start_mesh(**settings)
        ann = mesh.acting_for("ann")
        for case, card in cards.items():
            [same] = await pending(ann, runs[case])
            assert (same.id, same.kind, same.arguments_json) == (card.id, card.kind, card.arguments_json), case
            await decide(ann, card, "SKIP" if case == "unknown" else "APPROVE")
        [lost] = await pending(ann, runs["write"])
        assert lost.kind == APPROVAL_KIND_UNKNOWN_OUTCOME
        await decide(ann, lost, "SKIP")

        outputs = {"graph": "Receipt for graph, again", "ending": ""}
        for case, run in runs.items():
            events = await asyncio.wait_for(all_events(ann, run), 60)
            run = events[-1].run_finished.run
            expected = ("CANCELLED" if case == "ending" else "SUCCEEDED", outputs.get(case, f"Done: {case}"), True)
            assert (state(run), run.output, has_no_gaps(events)) == expected, (case, run.error)
            assert run.unknown_outcomes or case != "ending"
        second_writes = [f"{case}, again" for case in ("approval", "member", "graph", "plan", "attachment")]
        assert world.writes == dict.fromkeys([*runs, *second_writes, EMAIL], 1)
        # The call that was open is the only one to be made again.
        assert {step: count for step, count in world.asked.items() if count > 1} == {("model call", 1): 2}
        assert base64.b64encode(PICTURE).decode() in world.last_request["attachment"]
        assert EMAIL not in world.last_request["redacted"]
        assert "Done: approval" in world.last_request["queued"]

        for conversation, known in (("pending turn", "Receipt for pending turn"), ("earlier", "Done: plain")):
            await finished(ann, await begin(ann, "plain", conversation_id=conversation))
            assert world.last_request["plain"].count(known) == 1
        stored = await ann.memory.GetConversation(memory_pb2.GetConversationRequest(id="earlier"))
        assert stored.turns[0].messages[0].parts[0].attachment.name == "dot.png"
        assert base64.b64encode(PICTURE).decode() in world.last_request["plain"]

        found = await mesh.orchestrator.ListRuns(orchestrator_pb2.ListRunsRequest(query="CASE:  graph", agent="flow"))
        assert [run.id for run in found.runs] == [runs["graph"].id]
        export = await mesh.orchestrator.ExportRun(orchestrator_pb2.ExportRunRequest(id=runs["attachment"].id))
        before, *_, after = export.model_requests
        assert ("0.1.0" in before.note, after.note, export.attachments[0].data) == (True, "", PICTURE)
        assert base64.b64encode(PICTURE).decode() in after.request_json

        timestamp = str(int(time.time()))
        digest = hmac.digest(HOOK_SECRET.encode(), f"one.{timestamp}.{{}}".encode(), "sha256")
        delivery = {"webhook_id": "one", "timestamp": timestamp, "signature": f"v1,{base64.b64encode(digest).decode()}"}
        request = agents_pb2.FireTriggerRequest(tenant="default", name="hook", body=b"{}", **delivery)
        assert (await Stubs(mesh.channel, None).agents.FireTrigger(request)).run_id
        await mesh.stop()


async def test_a_dump_that_the_release_made_is_known_for_one(postgres):
    dump = gzip.decompress((HERE / "0.1.0" / "postgres.sql.gz").read_bytes()).decode()
    for script in (dump, f"BEGIN;\n{dump}\nCOMMIT;"):
        psql(url := postgres.new_database(), script)
        marks = []
        # As in the chart, where a job migrates and the services start later.
        for on_restore in (None, marks.append, marks.append):
            async with open_database(Settings(database_url=url), on_restore=on_restore):
                pass
        assert len(marks) == 1


async def answers(stubs, run, conversation):
    """What each kind of reading gives, or None where it fails."""

    async def usage_of_the_chat_model():
        return (await stubs.router.GetUsage(router_pb2.GetUsageRequest())).totals[0]

    calls = {
        "GetRun": stubs.orchestrator.GetRun(orchestrator_pb2.GetRunRequest(id=run.id)),
        "ListRuns": stubs.orchestrator.ListRuns(orchestrator_pb2.ListRunsRequest()),
        "WatchRun": all_events(stubs, run),
        "ListApprovals": stubs.orchestrator.ListApprovals(orchestrator_pb2.ListApprovalsRequest()),
        "GetRunStats": stubs.orchestrator.GetRunStats(orchestrator_pb2.GetRunStatsRequest()),
        "GetAgent": stubs.agents.GetAgent(agents_pb2.GetAgentRequest(name="clerk")),
        "ListTriggers": stubs.agents.ListTriggers(agents_pb2.ListTriggersRequest()),
        "ListApiKeys": stubs.admin.ListApiKeys(admin_pb2.ListApiKeysRequest()),
        "ListConversations": stubs.memory.ListConversations(memory_pb2.ListConversationsRequest()),
        "GetConversation": stubs.memory.GetConversation(memory_pb2.GetConversationRequest(id=conversation)),
        "ListMemories": stubs.memory.ListMemories(memory_pb2.ListMemoriesRequest()),
        "Search": stubs.retrieval.Search(retrieval_pb2.SearchRequest(collection="notes", query="chain")),
        "ListTasks": stubs.tool.ListTasks(tool_pb2.ListTasksRequest()),
        "GetUsage": usage_of_the_chat_model(),
    }
    results = await asyncio.gather(*calls.values(), return_exceptions=True)
    return {name: None if isinstance(each, grpc.RpcError) else each for name, each in zip(calls, results, strict=True)}


async def test_a_released_process_that_is_left_running_fails_and_never_misreads(
    released, cluster, start_mesh, tmp_path
):
    async with open_world() as world, Server(tmp_path, env=released, **world.settings, **cluster) as old:
        await old.stubs.agents.Apply(SETUP)
        runs = {case: await begin(old.stubs, case) for case in ("model call", "write", "approval")}
        [card] = await pending(old.stubs, runs["approval"])
        await eventually(lambda: world.asked["model call", 1] and world.writes["write"])

        mesh = await start_mesh(**world.settings, **cluster)
        for change in (decide(old.stubs, card), begin(old.stubs, "plain")):
            with refused("INTERNAL"):
                await change
        world.go.set()
        await decide(mesh, card)
        for case, run in runs.items():
            events = await asyncio.wait_for(all_events(mesh, run), 60)
            assert (events[-1].run_finished.run.output, has_no_gaps(events)) == (f"Done: {case}", True)
        # The old tool service recorded the write that it had in flight, so nobody was asked.
        assert world.writes == dict.fromkeys([*runs, "approval, again"], 1)

        large = {"name": "large.png", "media_type": "image/png", "data": PICTURE * 1000}
        run = await finished(mesh, await begin(mesh, "plain", conversation_id="new", attachments=[large]))
        await mesh.user("ann")
        await mesh.memory.SaveMemory(memory_pb2.SaveMemoryRequest(text="The bike is red."))
        note = {"header": {"collection": "notes", "name": "care.md"}, "data": b"Oil the chain."}
        await mesh.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(**note))
        right = await answers(mesh, run, "new")
        assert None not in right.values()
        for name, answer in (await answers(old.stubs, run, "new")).items():
            assert answer in (None, right[name]), name
        # It would leave the conversation's attachments behind.
        with refused("INTERNAL"):
            await old.stubs.memory.DeleteConversation(memory_pb2.DeleteConversationRequest(id="new"))
        # Neither release works for the other, and each takes the refusal for a peer that is down.
        with refused("UNAUTHENTICATED", "BAD_MESH_TOKEN"):
            await Stubs(old.channel, mesh.peer().key).tool.ListTools(tool_pb2.ListToolsRequest())
        await mesh.stop()
