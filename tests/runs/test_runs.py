"""A run from acceptance to its end."""

import asyncio

import pytest

from runyard.v1 import agents_pb2, memory_pb2
from runyard.v1 import orchestrator_pb2 as api
from tests.support.endpoint import Reply
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import (
    all_events,
    apply,
    cancel,
    create,
    finished,
    get,
    has_no_gaps,
    kind,
    of_kind,
    shown_text,
    state,
    until,
    watch,
)


async def test_a_run_calls_a_tool_streams_its_answer_and_adds_up(start_shop, provider, stores):
    mesh = await start_shop(stores)
    provider.script = [call("calculator", expression="6*7"), Turn(["It is ", "42", "."], pace=0.01)]
    events = await mesh.events("What is 6 times 7?", agent="shop")

    assert [(kind(event), event.step) for event in events if event.sequence] == [
        ("run_started", ""), ("context_assembled", "@context"), ("model_started", "1"), ("model_finished", "1"),
        ("tool_started", "1/tool/0"), ("tool_finished", "1/tool/0"), ("model_started", "2"), ("model_finished", "2"),
        ("run_finished", ""),
    ]  # fmt: skip
    run = events[-1].run_finished.run
    assert has_no_gaps(events)
    assert (state(run), run.output, shown_text(events), run.model) == (
        "SUCCEEDED",
        "It is 42.",
        "It is 42.",
        "mock/model",
    )
    assert (run.usage.input_tokens, run.usage.output_tokens, run.usage.cost_usd) == (20, 10, pytest.approx(0.00014))
    assert (run.agent_version, dict(run.activity[0].tool_calls), len(run.trace_id)) == (1, {"calculator": 1}, 32)
    assert provider.requests[1]["messages"][-1]["content"] == "42"
    assert await get(mesh, run) == run
    assert await all_events(mesh, run) == [event for event in events if event.sequence]


async def test_calls_of_one_step_run_side_by_side_and_keep_their_order(start_shop, provider, endpoint):
    mesh, both_arrived = await start_shop(effect="read"), asyncio.Barrier(2)

    async def answer(request):
        await both_arrived.wait()
        return str(request.json["n"])

    endpoint.script = answer
    provider.script = [Turn(calls=[("refund", {"n": 1}), ("refund", {"n": 2})]), "done"]
    await mesh.run(agent="shop")
    assert [message["content"] for message in provider.requests[1]["messages"][-2:]] == ["1", "2"]


async def test_a_models_mistakes_go_back_to_it_and_unlisted_tools_never_run(start_shop, provider, endpoint):
    mesh = await start_shop(effect="read")
    await apply(mesh, name="sums", tools=["calculator"])
    provider.script = [Turn(calls=[("refund", {}), ("calculator", {"wrong": 1}), ("calculator", "{nope")]), "sorry"]
    events = await mesh.events(agent="sums")
    assert [result.is_error for result in of_kind(events, "tool_finished")] == [True] * 3
    assert (events[-1].run_finished.run.output, endpoint.received) == ("sorry", [])


async def test_bad_requests_name_their_cause_and_store_nothing(start_shop):
    mesh = await start_shop()
    await apply(mesh, name="typed", input_schema_json='{"type": "object", "required": ["order"]}')
    member = await mesh.user("ann")
    for code, word, request in [
        ("NOT_FOUND", "shop", {"agent": "shpo"}),
        ("INVALID_ARGUMENT", "empty", {"input": " "}),
        ("INVALID_ARGUMENT", "limits.input_bytes", {"input": "é" * (2**19 + 1)}),
        ("INVALID_ARGUMENT", "NUL", {"conversation_id": "a\0"}),
        ("INVALID_ARGUMENT", "nope", {"options": {"tools": ["nope"]}}),
        ("INVALID_ARGUMENT", "nope", {"options": {"models": ["nope/model"]}}),
        ("INVALID_ARGUMENT", "timeout", {"options": {"limits": {"timeout": {"seconds": -1}}}}),
        ("INVALID_ARGUMENT", "order", {"agent": "typed", "input": "{}"}),
        ("INVALID_ARGUMENT", "json_depth", {"agent": "typed", "input": "[" * 100_000}),
        ("INVALID_ARGUMENT", "image/png", {"attachments": [{"media_type": "text/html", "data": b"x"}]}),
        (
            "INVALID_ARGUMENT",
            "attachment_bytes",
            {"attachments": [{"media_type": "image/png", "data": bytes(21 * 2**20)}]},
        ),
        ("PERMISSION_DENIED", "vars", {"vars": {"a": "b"}}),
        ("PERMISSION_DENIED", "max_steps", {"options": {"limits": {"max_steps": 11}}}),
        ("PERMISSION_DENIED", "refund", {"options": {"tools": ["refund"]}}),
        ("PERMISSION_DENIED", "mock/other", {"options": {"models": ["mock/other"]}}),
    ]:
        with refused(code, word):
            await create(member, **request)
    assert not (await mesh.orchestrator.ListRuns(api.ListRunsRequest())).runs


async def test_options_narrow_for_a_member_and_replace_for_an_admin(start_shop, provider):
    mesh = await start_shop()
    provider.script = lambda _: "ok"
    await (await mesh.user("ann")).run(agent="shop", options={"tools": ["calculator"], "models": ["mock/*"]})
    await mesh.run(options={"tools": ["refund"], "models": ["mock/other"]})
    await mesh.run(options={"no_tools": True})
    offered = [
        (body["model"], [tool["function"]["name"] for tool in body.get("tools", [])]) for body in provider.requests
    ]
    assert offered == [("model", ["calculator"]), ("other", ["refund"]), ("model", [])]


async def test_a_request_id_starts_one_run_for_each_caller(start_shop, provider, stores):
    mesh = await start_shop(stores)
    provider.script = lambda _: "ok"
    runs = await asyncio.gather(*(create(mesh, request_id="once ✓", conversation_id="c") for _ in range(8)))
    assert len({run.id for run in runs}) == 1
    assert (await mesh.run(request_id="once ✓", conversation_id="c")).id == runs[0].id
    assert len(provider.requests) == 1
    with refused("ALREADY_EXISTS", runs[0].id):
        await create(mesh, "something else", request_id="once ✓")
    assert (await create(await mesh.user("ann"), request_id="once ✓")).id != runs[0].id


async def test_runs_in_a_conversation_go_one_at_a_time_in_order(start_shop, provider, stores):
    mesh, release = await start_shop(stores), asyncio.Event()
    provider.script = [Turn("first", hold=release), "second", "third"]
    first, second, dropped, third = [await create(mesh, text, conversation_id="c") for text in "abcd"]
    assert (state(second), second.waiting_behind) == ("QUEUED", first.id)
    assert state(await cancel(mesh, dropped)) == "CANCELLED"
    assert (await get(mesh, third)).waiting_behind == second.id
    release.set()
    await finished(mesh, third)
    said = [message["content"] for message in provider.requests[-1]["messages"] if message["role"] != "system"]
    assert said == ["a", "first", "b", "second", "d"]


async def test_simultaneous_runs_in_a_conversation_each_see_all_before_them(start_shop, provider, stores):
    mesh = await start_shop(stores)
    provider.script = lambda _: "ok"
    await asyncio.gather(*(mesh.run(agent="shop", conversation_id="c") for _ in range(6)))
    assert [len(body["messages"]) for body in provider.requests] == [2, 4, 6, 8, 10, 12]


async def test_a_cancelled_run_leaves_a_conversation_with_every_call_closed(start_shop, provider, endpoint):
    mesh = await start_shop(effect="read")
    endpoint.script = [Reply(hold=asyncio.Event())]
    provider.script = [call("refund"), "next"]
    run = await create(mesh, agent="shop", conversation_id="c")
    await eventually(lambda: endpoint.received)
    assert state(await cancel(mesh, run)) == state(await finished(mesh, run)) == "CANCELLED"
    await mesh.run(agent="shop", conversation_id="c")
    roles = [message["role"] for message in provider.requests[-1]["messages"]]
    assert roles[1:4] == ["user", "assistant", "tool"]
    stored = await mesh.memory.GetConversation(memory_pb2.GetConversationRequest(id="c"))
    assert len(stored.turns) == 2


async def test_a_watcher_may_leave_join_in_mid_answer_and_rejoin_at_any_cursor(start_shop, provider, stores):
    mesh, release = await start_shop(stores), asyncio.Event()
    provider.script = [Turn("so far 😀", hold=release)]
    run = await create(mesh)
    leaver = watch(mesh, run)
    await until(leaver, "text_delta")
    leaver.cancel()
    too_far, joiner = watch(mesh, run, after=2**62), watch(mesh, run)
    assert shown_text(await until(joiner, "text_delta")) == "so far 😀"
    release.set()
    last = (await until(joiner, "run_finished"))[-1]
    assert state(last.run_finished.run) == "SUCCEEDED"
    assert [event async for event in too_far] == []
    for cursor in range(last.sequence + 2):
        sequences = [event.sequence async for event in watch(mesh, run, cursor)]
        assert sequences == list(range(cursor + 1, last.sequence + 1))


async def test_failover_in_mid_answer_tells_watchers_to_discard(start_mesh, provider):
    mesh = await start_mesh(**provider.settings | {"models": {"default": ["mock/a", "mock/b"]}})
    provider.script = [Turn(["wrong ", "start"], pace=0.05, sever=True), "right"]
    events = await mesh.events()
    run = events[-1].run_finished.run
    assert (len(of_kind(events, "text_discarded")), shown_text(events)) == (1, "right")
    assert (run.output, run.model, run.failovers) == ("right", "mock/b", 1)


async def test_failures_of_the_model_or_the_context_fail_the_run_with_their_cause(start_shop, provider):
    mesh = await start_shop()
    provider.script = [Turn("no such parameter", status=400)]
    assert "no such parameter" in (await mesh.run()).error.message
    run = await mesh.run(options={"context": {"collections": ["missing"]}})
    assert (state(run), "missing" in run.error.message, len(provider.requests)) == ("FAILED", True, 1)


async def test_others_runs_are_not_found(start_shop, provider, stores):
    mesh = await start_shop(stores)
    provider.script = lambda _: "secret"
    ann, backend = await mesh.user("ann"), await mesh.user("backend", "service")
    run = await ann.run()
    strangers = [await mesh.user("bob"), await mesh.user("rae", "reviewer"), await mesh.user("ann", "admin", "other")]
    for stranger in [*strangers, backend.acting_for("bob")]:
        for attempt in (get, cancel, all_events):
            with refused("NOT_FOUND"):
                await attempt(stranger, run)
        for rpc, request in [("ReplayRun", api.ReplayRunRequest), ("ExportRun", api.ExportRunRequest)]:
            with refused("NOT_FOUND"):
                await getattr(stranger.orchestrator, rpc)(request(id=run.id))
        assert not (await stranger.orchestrator.ListRuns(api.ListRunsRequest())).runs
        assert not (await stranger.orchestrator.GetRunStats(api.GetRunStatsRequest())).stats
    assert await get(mesh, run) == await get(backend.acting_for("ann"), run) == run


async def test_lists_filter_page_and_abridge(start_shop, provider, stores):
    mesh = await start_shop(stores)
    provider.script = lambda _: "y" * 900
    runs = [await mesh.run(text, agent=agent) for text, agent in [("100% Sure\0", "shop"), ("x" * 900, ""), ("z", "")]]

    async def listed(**filters):
        return await mesh.orchestrator.ListRuns(api.ListRunsRequest(**filters))

    first = await listed(page_size=2)
    second = await listed(page_size=2, page_token=first.next_page_token)
    assert [run.id for run in (*first.runs, *second.runs)] == [run.id for run in reversed(runs)]
    assert (len(first.runs[1].input), len((await get(mesh, runs[1])).output)) == (500, 900)
    for filters in ({"agent": "shop"}, {"query": "% sure"}, {"conversation_id": runs[0].conversation_id}):
        assert [run.id for run in (await listed(**filters)).runs] == [runs[0].id]
    assert not (await listed(state="RUN_STATE_FAILED")).runs
    stats = (await mesh.orchestrator.GetRunStats(api.GetRunStatsRequest())).stats
    assert {row.agent: row.succeeded for row in stats} == {"assistant": 2, "shop": 1}


async def test_retention_deletes_finished_runs(start_shop, provider, stores):
    mesh = await start_shop({"retention_days": 0.3 / 86400, **stores})
    provider.script = ["old", Turn("still going", hold=asyncio.Event())]
    await mesh.run()
    running = await create(mesh)

    async def only_the_running_one_is_left():
        return [run.id for run in (await mesh.orchestrator.ListRuns(api.ListRunsRequest())).runs] == [running.id]

    await eventually(only_the_running_one_is_left)


async def test_a_tenants_own_agent_takes_a_built_in_name_until_it_is_archived(start_shop, provider):
    mesh = await start_shop()
    provider.script = lambda _: "ok"
    await apply(mesh, name="assistant", instructions="Our own.")
    versions = [(await stubs.run()).agent_version for stubs in (mesh, await mesh.user("olga", tenant="other"))]
    await mesh.agents.ArchiveAgent(agents_pb2.ArchiveAgentRequest(name="assistant"))
    assert [*versions, (await mesh.run()).agent_version] == [1, 0, 0]
    assert ["tools" in body for body in provider.requests] == [False, True, True]


async def test_an_answer_cut_at_the_output_limit_is_marked(start_shop, provider):
    mesh = await start_shop()
    provider.script = [Turn("Half of i", finish="length"), "All of it."]
    runs = [await mesh.run(), await mesh.run()]
    assert [(run.output, run.truncated) for run in runs] == [("Half of i", True), ("All of it.", False)]


async def test_a_cancelled_call_is_priced(start_shop, provider):
    mesh = await start_shop()
    provider.script = [Turn("Some words so far", hold=asyncio.Event())]
    run = await create(mesh)
    await until(watch(mesh, run), "text_delta")
    await cancel(mesh, run)
    usage = (await finished(mesh, run)).usage
    assert usage.estimated
    assert usage.cost_usd == pytest.approx((usage.input_tokens * 2 + usage.output_tokens * 10) / 1e6)


async def test_a_model_may_be_named_without_its_provider(start_shop, provider):
    mesh = await start_shop()
    provider.script = ["ok"]
    assert (await (await mesh.user("ann")).run(options={"models": ["model"]})).model.endswith("/model")
