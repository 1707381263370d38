"""Runs that outgrow their model's window."""

import asyncio
import itertools
import json
import re

import pytest

from runyard.v1 import orchestrator_pb2
from tests.runs import test_every_step as sweep
from tests.support.long_tasks import facts_in, facts_of, is_summary, page, reader, share_that_extend, summarising
from tests.support.provider import Turn, call
from tests.support.runs import all_events, answer, apply, create, finished, of_kind, open_waits, state, steer

crash_points = sweep.crash_points


def tools_of(body):
    return [tool["function"]["name"] for tool in body.get("tools", ())]


def outcome(events):
    return events[-1].run_finished.run


async def test_sixty_large_results_all_pass_through_a_summary_and_the_cache_holds(start_desk, provider):
    mesh = await start_desk(128_000, 30_000, {"limits": {"max_steps": 61, "max_tool_calls": 60}})
    provider.script = reader(60)
    events = await mesh.events("Read all the pages.", agent="desk", conversation_id="c")
    requests = provider.requests
    assert outcome(events).output == "All read."
    assert len(of_kind(events, "context_compacted")) == sum(map(is_summary, requests)) == 5
    assert not of_kind(events, "request_shortened")
    seen = json.dumps([*filter(is_summary, requests), requests[-1]])
    assert all(page(number, 30_000) in seen for number in range(60))
    assert facts_in(requests[-1]) == facts_of(60)
    assert share_that_extend(requests) >= 0.8
    assert requests[-1]["messages"][1]["content"].endswith("Read all the pages.")
    assert (tools_of(requests[0]), tools_of(requests[-1])) == (["read", "pay"], ["read", "pay", "read_result"])

    await mesh.run("Thanks.", agent="desk", conversation_id="c")
    [following] = provider.requests[len(requests) :]
    assert facts_in(following) == facts_of(60)


@pytest.mark.parametrize("size", [3000, 9000, 60_000])
async def test_a_member_loses_nothing_on_a_small_model(start_desk, provider, size):
    mesh = await start_desk(page_size=size, models={"default": ["mock/model"], "summary": ["mock/cheap"]})
    await apply(mesh, name="team", strategy="sequential", members=["desk"], limits={"max_tool_calls": 20})
    provider.script = reader(8)
    events = await mesh.events(agent="team")
    assert (outcome(events).output, facts_in(provider.requests[-1])) == ("All read.", facts_of(8))
    assert not of_kind(events, "request_shortened")
    assert {(is_summary(body), body["model"]) for body in provider.requests} == {(True, "cheap"), (False, "model")}
    assert provider.requests[-1]["messages"][-1]["role"] == "tool"


async def test_the_task_the_users_messages_and_the_writes_stay_whatever_the_summary_says(start_desk, provider):
    mesh, asked, release = await start_desk(), asyncio.Event(), asyncio.Event()
    turns = iter([call("pay", amount=7), Turn("Paid.", hold=release), *(call("read", page=n) for n in range(14))])

    def script(body):
        if len(provider.received) == 2:
            asked.set()
        return "Things happened." if is_summary(body) else next(turns, "Done.")

    provider.script = script
    run = await create(mesh, "Pay, then read.", agent="desk")
    await asked.wait()
    await mesh.orchestrator.SteerRun(orchestrator_pb2.SteerRunRequest(id=run.id, input="Mind the footnotes."))
    release.set()
    assert (await finished(mesh, run)).output == "Done."
    last = json.dumps(provider.requests[-1])
    assert sum(map(is_summary, provider.requests)) >= 2
    assert "FACT-0" not in last
    for words in ("Pay, then read.", "Mind the footnotes.", "Things happened.", r"pay {\"amount\":"):
        assert last.count(words) == 1, words


async def test_a_message_that_comes_during_a_summary_is_in_the_next_request_and_stays(start_desk, provider):
    mesh, summarising, release = await start_desk(), asyncio.Event(), asyncio.Event()
    await apply(mesh, name="asker", tools=["read", "ask_user"], limits={"max_steps": 20})
    pages, after = itertools.count(), iter([call("ask_user", question="Go on?"), "Done."])

    def script(body):
        if is_summary(body):
            summarising.set()
            return Turn("Things happened.", hold=release)
        return next(after) if release.is_set() else call("read", page=next(pages))

    provider.script = script
    run = await create(mesh, agent="asker")
    await summarising.wait()
    await steer(mesh, run, "Mind the footnotes.")
    release.set()
    # The wait makes the run resume from its log.
    await answer(mesh, *await open_waits(mesh, run), "Yes.")
    assert (await finished(mesh, run)).output == "Done."
    first, second = (body["messages"] for body in provider.requests[-2:])
    assert (first[-1]["content"], second[:-2]) == ("Mind the footnotes.", first)


@pytest.mark.parametrize("strategy", ["tool_loop", "plan"])
async def test_read_result_finds_and_pages_through_what_has_left(start_desk, provider, strategy):
    mesh = await start_desk(page_size=9000)
    provider.script = reader(4)
    await mesh.run(agent="desk", conversation_id="c")
    await apply(mesh, name="later", strategy=strategy, tools=["read"], limits={"max_steps": 6})
    pages = []

    def script(body):
        assert "read_result" in tools_of(body)
        last = body["messages"][-1]
        if last["role"] == "user":
            return call("read_result", find="fact-0B")
        if found := re.match(r"id (\w+), from read", last["content"]):
            pages.append(found[1])
            return call("read_result", id=found[1])
        text, _, rest = last["content"].partition("\n[It goes on at offset ")
        pages.append(text)
        return call("read_result", id=pages[0], offset=int(rest.partition(",")[0])) if rest else "Done."

    provider.script = summarising(script)
    await mesh.run("What was on the first?", agent="later", conversation_id="c")
    assert "".join(pages[1:4]).startswith(page(0, 9000))


async def test_read_result_reaches_only_the_agents_own_results(start_desk, provider):
    mesh = await start_desk(agent={"tools": ["read", "read_result"]})
    turns = [call("read", page=number) for number in range(7)]
    turns += [call("read_result", find="FACT-0c"), call("read_result", id="nothing"), call("read_result", offset="x")]
    provider.script = summarising(lambda _: turns.pop(0) if turns else "Done.")
    found, missing, bad = of_kind(await mesh.events(agent="desk"), "tool_finished")[-3:]
    assert ("FACT-0c" in found.result, missing.is_error, bad.is_error) == (True, True, True)
    turns.append(call("read_result", find="FACT-0c"))
    assert of_kind(await mesh.events(agent="desk"), "tool_finished")[0].result == "Nothing was found."


async def test_a_summary_is_redacted_and_within_the_runs_limits(start_desk, provider, endpoint):
    mesh = await start_desk()
    endpoint.script = lambda request: f"FACT-{request.json['page']}c " + "Call +44 20 7946 0958 now, " * 900
    provider.script = reader(2)
    run = await mesh.run(agent="desk", options={"redact_pii": True})
    assert run.output == "All read."
    assert sum(map(is_summary, provider.requests)) > 2
    assert not re.search("7946|0958", json.dumps(provider.requests))
    assert run.usage.input_tokens == 10 * len(provider.requests)

    provider.received.clear()
    run = await mesh.run(agent="desk", options={"limits": {"max_total_tokens": 3000}})
    assert (run.error.reason, len(provider.requests)) == ("TOKEN_LIMIT", 1)


async def test_dense_text_is_cut_sooner(start_desk, provider):
    mesh, read = await start_desk(32_000), reader(25)

    def script(body):
        turn = Turn(turn) if isinstance(turn := read(body), str) else turn
        turn.input_tokens = len(json.dumps(body["messages"])) * 2 // 3
        return turn if turn.input_tokens < 32_000 else Turn("maximum context length exceeded", status=400)

    provider.script = script
    events = await mesh.events(agent="desk")
    assert (outcome(events).output, of_kind(events, "request_shortened")) == ("All read.", [])


async def test_without_a_summary_the_routers_last_resort_shows(start_desk, provider):
    mesh, read = await start_desk(page_size=30_000), reader(1)
    provider.script = lambda body: Turn(status=400) if is_summary(body) else read(body)
    events = await mesh.events(agent="desk")
    assert (outcome(events).output, of_kind(events, "context_compacted")) == ("All read.", [])
    assert of_kind(events, "request_shortened")[0].shortened_parts == 1


@pytest.mark.parametrize("team", [False, True])
async def test_go_on_picks_up_after_a_limit(start_desk, provider, endpoint, team):
    mesh, read = await start_desk(agent={"limits": {"max_steps": 9, "max_tool_calls": 20}}), reader(14)
    await apply(mesh, name="lead", members=["desk"], tools=["read"], limits={"max_tool_calls": 9})
    agent = "lead" if team else "desk"
    provider.script = lambda body: call("desk", input="Read.") if team and len(provider.received) == 1 else read(body)
    assert state(await mesh.run("Read all.", agent=agent, conversation_id="c")) == "FAILED"
    assert (await mesh.run("go on", agent=agent, conversation_id="c")).output == "All read."
    assert [arguments["page"] for arguments in endpoint.arguments] == list(range(14))
    assert facts_in(provider.requests[-1]) == facts_of(14)
    assert "Read all." in str(provider.requests[-1])


async def test_a_crash_at_any_entry_changes_nothing(start_desk, provider, crash_points):
    mesh = await start_desk(4000, 9000, {"context": {"history_window": 2}})
    read = reader(2)
    provider.script = lambda body: "Hello." if body["messages"][-1]["content"].endswith("Hi.") else read(body)

    async def greet(name):
        for _ in range(2):
            await mesh.run("Hi.", agent="desk", conversation_id=name)

    async def drive(name):
        return await all_events(mesh, await create(mesh, agent="desk", conversation_id=name))

    await greet("clean")
    clean = await drive("clean")
    assert len(of_kind(clean, "context_compacted")) == 3
    points = {f"{at} {kept}": (at, kept) for at, kept in itertools.product(range(1, clean[-1].sequence), (False, True))}
    await asyncio.gather(*map(greet, points))
    crash_points.update(points)
    crashed = await asyncio.gather(*map(drive, points))
    for name, events in zip(points, crashed, strict=True):
        assert sweep.work_done(events) == sweep.work_done(clean), name
        assert of_kind(events, "context_compacted") == of_kind(clean, "context_compacted"), name
        assert outcome(events).output == "All read.", name
    assert not crash_points
