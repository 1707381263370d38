"""ReplayRun, and runs whose writes are held."""

from runyard.ext import Extension, strategy
from runyard.v1 import orchestrator_pb2 as api
from tests.support.provider import Turn, call
from tests.support.runs import (
    all_events,
    answer,
    apply,
    create,
    decide,
    finished,
    of_kind,
    open_waits,
    pending,
    results_in,
    steer,
    until,
    watch,
)


async def replay(stubs, run, **request):
    return await stubs.orchestrator.ReplayRun(api.ReplayRunRequest(id=run.id, **request))


async def test_a_replay_answers_from_the_recording_and_reports_new_writes(start_shop, provider, endpoint):
    mesh = await start_shop()
    provider.script = ["Hello, Ann.", call("refund", order=1, amount=5), "done"]
    await mesh.run("I am Ann.", agent="shop", conversation_id="c")
    first = await create(mesh, "Refund me.", agent="shop", conversation_id="c")
    endpoint.script = ["refund 77"]
    await decide(mesh, *await pending(mesh, first))
    await finished(mesh, first)

    await apply(mesh, name="shop", instructions="Second version.", tools=["calculator", "refund"])
    calls = [("refund", {"amount": 5, "order": 1}), ("refund", {"order": 2}), ("calculator", {"expression": "1+1"})]
    provider.script = [Turn(calls=calls), "again"]
    events = await all_events(mesh, await replay(mesh, first, agent="shop@2"))
    run = events[-1].run_finished.run
    results = [message["content"] for message in provider.requests[-1]["messages"][-3:]]
    assert (results[0], "not called" in results[1], results[2]) == ("refund 77", True, "2")
    assert (run.replay_of, run.agent_version, run.divergences, run.output) == (first.id, 2, 1, "again")
    assert (len(endpoint.received), of_kind(events, "approval_requested"), run.conversation_id != "c") == (1, [], True)
    assert "Hello, Ann." in str(provider.requests[-1])

    provider.script = [call("refund", order=1, amount=5), "live"]
    live = await replay(mesh, first, live_tools=True)
    await decide(mesh, *await pending(mesh, live))
    assert ((await finished(mesh, live)).agent_version, list(endpoint.counts.values())) == (1, [1, 1])


async def test_a_replay_that_words_its_question_anew_is_told_the_recorded_answer(start_shop, provider):
    mesh = await start_shop()
    await apply(mesh, name="asker", tools=["ask_user"])
    provider.script = [call("ask_user", question="Which?"), "end", call("ask_user", question="Which one?"), "end"]
    await answer(mesh, *await open_waits(mesh, first := await create(mesh, agent="asker")), "staging")
    await finished(mesh, first)
    assert (await finished(mesh, await replay(mesh, first))).divergences == 1
    assert results_in(provider.requests[-1])[0].endswith('- {"question": "Which?"}: staging')


async def test_a_replay_of_a_replay_still_has_what_the_user_said(start_shop):
    @strategy(steerable=True)
    async def asks(run):
        answered = await run.ask_user("which", "Which?")
        await run.sleep("nap", 999)
        return answered.answer_json + "".join(each.parts[0].text for each in await run.steering("1"))

    mesh = await start_shop({"extensions": [Extension("test", strategies=[asks])]})
    await apply(mesh, name="asker", strategy="asks")
    await answer(mesh, *await open_waits(mesh, run := await create(mesh, agent="asker")), "staging")
    await until(watch(mesh, run), "wait_closed")
    await steer(mesh, run, " Hurry.")
    for _ in range(2):
        await finished(mesh, run)
        run = await replay(mesh, run)
    assert (await finished(mesh, run)).output == '"staging" Hurry.'


async def test_held_writes_never_go_out_even_if_they_need_no_approval(start_shop, provider, endpoint):
    mesh = await start_shop(approval="none")
    provider.script = [call("refund"), "end"]
    run = await mesh.run(agent="shop", options={"hold_writes": True})
    assert (run.divergences, endpoint.received) == (1, [])


async def test_a_replay_gets_the_summary_that_the_run_had(start_shop, provider):
    mesh = await start_shop()
    provider.script = lambda body: "Ann likes tea." if "Write the new summary" in str(body) else "ok"
    for _ in range(8):
        run = await mesh.run(conversation_id="c", options={"context": {"history_window": 2}})
    await finished(mesh, await replay(mesh, run))
    assert "Ann likes tea." in str(provider.requests[-1])
    assert provider.requests[-1]["messages"] == provider.requests[-2]["messages"]
