"""A conversation as its runs' models are shown it."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import func, select

from runyard.kit.payloads import payloads
from runyard.kit.sql import open_database
from runyard.memory import history
from runyard.memory.tables import turns
from runyard.orchestrator.engine.tables import run_log
from runyard.orchestrator.steps import prompts
from runyard.orchestrator.steps.cuts import Room, cut_conversation, size_of
from runyard.v1 import orchestrator_pb2, retrieval_pb2
from tests.memory.messages import answer, append, assert_valid, calls, results, user
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.long_tasks import facts_in, is_summary, share_that_extend, summarising
from tests.support.provider import Turn, call
from tests.support.runs import apply, finished, of_kind

sizes = st.sampled_from([1, 200, 3000, 40_000]).map("x".__mul__)
any_turn = st.builds(
    lambda asked, steps, said: [
        user(asked),
        *(m for text in steps for m in (calls("a"), results("a", text=text))),
        *said,
    ],
    sizes,
    st.lists(sizes, max_size=4),
    st.lists(sizes.map(answer), max_size=1),
)


@given(st.lists(any_turn, min_size=1, max_size=8), st.integers(1, 30))
def test_any_cut_is_valid_and_fits(conversation, window):
    messages, room = [message for turn in conversation for message in turn], Room(8000, 6000)
    cut = cut_conversation(messages, room, window)
    shown = [*cut.kept.values(), *messages[cut.covered :]]
    assert_valid(shown)
    assert len(shown) <= window
    assert size_of(shown) <= room.tokens / 2


@pytest.mark.parametrize("window", [1, 2, 6, 30])
async def test_no_turn_falls_between_the_window_and_the_summary(start_desk, provider, window):
    mesh, count = await start_desk(128_000, agent={"context": {"history_window": window}}), max(window, 8)
    provider.script = summarising(lambda _: "Noted.")
    for number in range(count):
        padding = "word " * 4000 * (number == 1)
        await mesh.run(f"{padding}FACT-{number} {padding}", agent="desk", conversation_id="c")
        assert facts_in(request := provider.requests[-1]) == {f"FACT-{each}" for each in range(number + 1)}
        assert len(request["messages"]) <= window + 2
    if window == 30:
        assert share_that_extend(provider.requests) >= 0.8


async def test_a_backlog_is_summarised_whole_and_once(start_desk, provider, monkeypatch):
    monkeypatch.setattr(history, "TURNS", 7)
    mesh, provider.script = await start_desk(), summarising(lambda _: "Noted.")
    for number in range(30):
        await append(mesh.peer(), number, user(f"FACT-{number}"), answer("word " * 500))
    await mesh.run(agent="desk", conversation_id="chat")
    provider.received.clear()
    await mesh.run(agent="desk", conversation_id="chat")
    [request] = provider.requests
    assert len(facts_in(request)) == 30


async def test_turns_stay_if_they_cannot_be_summarised(start_desk, provider):
    mesh = await start_desk(agent={"context": {"history_window": 2}})
    provider.script = lambda body: Turn(status=400) if is_summary(body) else "Noted."
    for number in range(3):
        events = await mesh.events(f"FACT-{number}", agent="desk", conversation_id="c")
    assert len(facts_in(provider.requests[-1])) == 3
    assert "could not be summarised" in of_kind(events, "context_assembled")[0].notices[0]


@pytest.mark.parametrize("first_model", ["mock/model", "mock/large"])
async def test_a_large_result_on_a_small_model_costs_nothing_that_was_said(start_desk, provider, first_model):
    mesh, turns = await start_desk(page_size=60_000), [call("read", page=0), "It is about gears."]
    provider.script = lambda body: "Things." if is_summary(body) else turns.pop(0) if turns else "Yes."
    await mesh.run("What is it about?", agent="desk", conversation_id="c", options={"models": [first_model]})
    for question in ("Sure?", "Really?"):
        events = await mesh.events(question, agent="desk", conversation_id="c")
        assert not of_kind(events, "request_shortened")
        assert all(said in str(provider.requests[-1]) for said in ("What is it about?", "It is about gears."))


@pytest.mark.parametrize("later", ["team", "desk"])
async def test_a_members_write_is_known_to_every_later_agent(start_desk, provider, later):
    mesh = await start_desk(agent={"context": {"history_window": 2}})
    await apply(mesh, name="team", strategy="sequential", members=["desk"])
    turns = [call("pay", amount=7), Turn(status=400)]
    provider.script = lambda body: turns.pop(0) if turns else "Things."
    assert (await mesh.run("Pay.", agent="team", conversation_id="c")).error.reason
    for _ in range(3):
        await mesh.run("Again.", agent=later, conversation_id="c")
        *_, note, question = provider.requests[-1]["messages"]
        assert ('pay {"amount":' in note["content"], question["content"]) == (True, "Again.")


async def test_an_image_and_a_window_are_stored_once(start_desk, provider):
    mesh, provider.script = await start_desk(128_000), lambda _: os.urandom(2000).hex()
    image = {"name": "a.png", "media_type": "image/png", "data": b"\x89PNG\r\n\x1a\n" + os.urandom(2**20)}

    async def stored():
        columns = payloads.c.data, list(run_log.c)[-1], turns.c.body, turns.c.with_attachments
        async with open_database(mesh.settings) as database:
            return sum([(await database.fetch_one(select(func.sum(func.length(each)))))[0] for each in columns])

    await mesh.run("Look.", agent="desk", conversation_id="c", attachments=[image])
    assert (before := await stored()) < 1.05 * 2**20
    for _ in range(10):
        await mesh.run("Thanks.", agent="desk", conversation_id="c")
    assert await stored() - before < 150_000
    assert "data:image/png" in json.dumps(provider.requests[-1])


async def test_the_model_is_told_the_day_and_a_replay_its_first_runs(start_desk, provider, monkeypatch):
    mesh, provider.script = await start_desk(agent={"instructions": "Help."}), lambda _: "Fine."
    today = datetime.now(UTC)
    run = await mesh.run(agent="desk")

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return today + timedelta(days=3)

    monkeypatch.setattr(prompts, "datetime", Later)
    await finished(mesh, await mesh.orchestrator.ReplayRun(orchestrator_pb2.ReplayRunRequest(id=run.id)))
    await mesh.run(agent="desk")
    first, replayed, slept = (request["messages"][0]["content"] for request in provider.requests)
    assert first == replayed == f"Help.\n\nToday is {today:%A, %F} (UTC)."
    assert slept.endswith(f"{Later.now(UTC):%F} (UTC). You began this task on {today:%A, %F}.")


async def test_an_empty_reply_is_asked_for_once_more(start_desk, provider):
    mesh, provider.script = await start_desk(agent={"limits": {"max_steps": 1}}), ["", "There.", " \n", "", "Fine."]
    assert (await mesh.run(agent="desk", conversation_id="c")).output == "There."
    assert provider.requests[0]["messages"][1:] == provider.requests[1]["messages"][1:]
    failed = await mesh.run(agent="desk", conversation_id="c")
    assert (failed.error.reason, "mock/model" in failed.error.message) == ("EMPTY_REPLY", True)
    await mesh.run(agent="desk", conversation_id="c")
    assert [message["content"] for message in provider.requests[-1]["messages"][1:]] == ["hi", "There.", "hi", "hi"]


async def test_a_follow_up_is_searched_for_with_what_it_follows(start_mesh, provider):
    async with ScriptedEmbeddings() as embeddings:
        mesh, provider.script = await start_mesh(**embeddings.settings(**provider.settings)), lambda _: "A fine one."
        for name in ("Atlas", "Breeze", "Canyon", "Comet", "Delta", "Mesa", "Pilot", "Willow"):
            for topic in ("warranty", "delivery"):
                header = {"collection": "bikes", "name": f"{name}-{topic}.md"}
                request = retrieval_pb2.IngestDocumentRequest(header=header, data=f"{name} bike {topic}".encode())
                await mesh.retrieval.IngestDocument(request)
        await apply(mesh, name="shop", context={"collections": ["bikes"]})
        asked = ("Tell me about the Willow bike", "How long is its warranty?", "And Mesa delivery?")
        runs = [await mesh.run(question, agent="shop", conversation_id="c") for question in asked]
    assert [run.citations[0].document for run in runs[1:]] == ["Willow-warranty.md", "Mesa-delivery.md"]
    assert len(provider.requests) == 3
