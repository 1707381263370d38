"""Filters, search, ratings and statistics."""

import itertools
import random
import time

import pytest
from sqlalchemy import func, insert, select, text

from runyard.kit.identity import ROOT
from runyard.kit.ids import first_id
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.orchestrator.engine.tables import brief_columns, runs
from runyard.orchestrator.runs.finding import indexer, search, texts
from runyard.orchestrator.runs.finding.tables import run_terms, run_texts
from runyard.orchestrator.runs.queries import RunQueries
from runyard.v1 import agents_pb2
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from tests.support.mesh import refused
from tests.support.provider import call
from tests.support.runs import apply, cancel, create, finished, get, pending


async def found(stubs, **filters):
    return [run.id for run in (await stubs.orchestrator.ListRuns(api.ListRunsRequest(**filters))).runs]


async def rate(stubs, run, rating, comment=""):
    return await stubs.orchestrator.RateRun(api.RateRunRequest(id=run.id, rating=f"RATING_{rating}", comment=comment))


async def test_a_run_is_found_at_once_by_what_it_has_now(start_shop, provider, stores):
    mesh = await start_shop(stores)
    ann = await mesh.user("ann")
    provider.script = [call("refund"), "long " * 200]
    waiting = await create(ann, agent="shop", labels={"team": "eu", "ticket": "7"})
    await pending(ann, waiting)
    assert await found(mesh, labels={"team": "eu"}, state="RUN_STATE_WAITING") == [waiting.id]
    with refused("FAILED_PRECONDITION", "ended"):
        await rate(ann, waiting, "BAD")
    await cancel(ann, waiting)
    assert await found(mesh, labels={"team": "eu"}, state="RUN_STATE_WAITING") == []
    assert await found(ann, labels={"team": "eu", "ticket": "7"}, reason="CANCELLED") == [waiting.id]
    assert await found(await mesh.user("bob"), labels={"team": "eu"}) == []

    run = await ann.run(agent="shop")
    await rate(ann, run, "GOOD")
    await rate(mesh, run, "BAD", "Too long.")
    rated = await get(ann, run)
    assert (rated.rating_comment, rated.rated_by, rated.output) == ("Too long.", "root", run.output)
    assert [await found(ann, rating=f"RATING_{each}") for each in ("GOOD", "BAD")] == [[], [run.id]]
    [version] = (await ann.orchestrator.GetRunStats(api.GetRunStatsRequest())).versions
    assert (version.agent_version, version.succeeded, version.rated_good, version.rated_bad) == (1, 1, 0, 1)
    assert not (await rate(ann, run, "UNSPECIFIED")).rating_comment
    assert await found(mesh, rating="RATING_BAD") == []


async def test_a_run_names_its_trigger(start_shop, provider):
    mesh = await start_shop()
    provider.script = lambda _: "ok"
    trigger = {"name": "daily", "agent": "shop", "input": "go", "schedule": {"cron": "0 0 1 1 *"}}
    await mesh.agents.Apply(agents_pb2.ApplyRequest(triggers=[trigger]))
    await mesh.agents.RunTrigger(agents_pb2.RunTriggerRequest(name="daily"))
    await mesh.run(agent="shop")
    [run] = (await mesh.orchestrator.ListRuns(api.ListRunsRequest(trigger="daily"))).runs
    assert (run.trigger, (await finished(mesh, run)).trigger) == ("daily", "daily")


@pytest.mark.parametrize("recent", [0, 5000])
async def test_search_ignores_case_and_spacing_and_reads_past_the_brief(
    start_shop, provider, stores, monkeypatch, recent
):
    monkeypatch.setattr(search, "RECENT", recent)
    mesh = await start_shop(stores)
    provider.script = lambda _: "ok"
    await apply(mesh, name="qa")
    first = await mesh.run('Refund  ORDER\n12345 to the Straße, 100% "now" 退款', agent="qa", conversation_id="c")
    long = await mesh.run("filler " * 300 + "needle" + " hay" * 20_000 + " last words\0", agent="shop")
    await mesh.run("something else")
    queries = ["refund order 12345", "fund ORD", "STRASSE", "0% ", '"now"', "退款", "QA@1", first.id[:-3]]
    for query in queries:
        assert await found(mesh, query=query) == await found(mesh, query=query, conversation_id="c") == [first.id], (
            query
        )
    assert await found(mesh, query="Needle") == await found(mesh, query="last  words") == [long.id]
    for query in ("qa@2", "1_345", "%%%", "order OR hay"):
        assert await found(mesh, query=query) == []


def made_up(chance, number, now):
    began = now - chance.uniform(0, 3 * 86400)
    run = pb.Run(id=f"{first_id('run', began)}{number:012x}", agent=chance.choice("ab"), user=chance.choice("uv"))
    run.agent_version, run.state, run.trigger = chance.randint(1, 2), chance.randint(1, 6), chance.choice(["", "t"])
    run.input, run.labels["k"] = chance.choice(["red fox", "red hen", "owl"]), chance.choice("xy")
    run.create_time.FromMicroseconds(int(began * 1e6))
    if run.state >= pb.RUN_STATE_SUCCEEDED:
        run.rating = chance.randint(0, 2)
        run.end_time.FromSeconds(int(min(now, began + 1 + chance.choice([1, 4000, 100_000]))))
    if run.state == pb.RUN_STATE_FAILED:
        run.error.reason = chance.choice(["TIME_LIMIT", "STEP_LIMIT"])
    return run


def row_of(run):
    row = {"id": run.id, "tenant": ROOT.tenant, "user_id": run.user, "conversation_id": run.id, "agent": run.agent}
    row |= {"turn": 1, "state": run.state, "epoch": 1, "orphaned": False, "signals": 0}
    return row | brief_columns(run) | {"ended_at": run.end_time.seconds or None}


async def test_any_filters_give_what_a_look_at_every_run_would(stores, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "RECENT", 7)
    monkeypatch.setattr(indexer, "BATCH_CHARACTERS", 500)
    chance, now = random.Random(1), int(time.time())
    stored = sorted((made_up(chance, number, now) for number in range(300)), key=lambda run: run.id, reverse=True)
    since, until = now - 100_000, now - 20_000
    filters = [
        ({"agent": "a"}, lambda run: run.agent == "a"),
        ({"agent": "a", "agent_version": 2}, lambda run: (run.agent, run.agent_version) == ("a", 2)),
        ({"user": "u"}, lambda run: run.user == "u"),
        ({"trigger": "t"}, lambda run: run.trigger),
        ({"labels": {"k": "x"}}, lambda run: run.labels["k"] == "x"),
        ({"state": pb.RUN_STATE_WAITING}, lambda run: run.state == pb.RUN_STATE_WAITING),
        ({"reason": "TIME_LIMIT"}, lambda run: run.error.reason == "TIME_LIMIT"),
        ({"rating": pb.RATING_BAD}, lambda run: run.rating == pb.RATING_BAD),
        ({"query": "D F"}, lambda run: "fox" in run.input),
        ({"query": "red"}, lambda run: "red" in run.input),
        ({"since": {"seconds": since}}, lambda run: run.end_time.seconds >= since),
        ({"until": {"seconds": until}}, lambda run: 0 < run.end_time.seconds < until),
    ]
    async with open_database(Settings(data_dir=tmp_path, **stores)) as database:
        await database.transact(lambda connection: connection.execute(insert(runs), list(map(row_of, stored))))
        filing = indexer.Indexer(database)
        await filing.sweep()
        queries = RunQueries(database, filing)

        async def every(**given):
            request, ids = api.ListRunsRequest(page_size=25, **given), []
            while True:
                page = await queries.list(ROOT, request)
                ids, request.page_token = ids + [run.id for run in page.runs], page.next_page_token
                if not request.page_token:
                    return ids

        for chosen in [
            *zip(filters),
            *itertools.combinations(filters, 2),
            *(chance.sample(filters, 4) for _ in range(9)),
        ]:
            given = {name: value for request, _ in chosen for name, value in request.items()}
            if sum("query" in request for request, _ in chosen) < 2:
                assert await every(**given) == [run.id for run in stored if all(check(run) for _, check in chosen)], (
                    given
                )

        stats = await queries.stats(ROOT, api.GetRunStatsRequest(since={"seconds": since}))
        behind = {"since": stats.since, "purpose": pb.RUN_PURPOSE_ORDINARY}
        assert len(stats.failures) == 8
        for each in stats.failures:
            ids = await every(agent=each.agent, agent_version=each.agent_version, reason=each.reason, **behind)
            assert len(ids) == each.runs
        assert sum(day.rated_bad for day in stats.stats) == len(await every(rating=pb.RATING_BAD, **behind))
        for seconds, any_found in [(-(2**63), True), (2**63 - 1, False)]:
            assert (
                bool((await queries.stats(ROOT, api.GetRunStatsRequest(since={"seconds": seconds}))).stats) == any_found
            )
            assert bool(await every(since={"seconds": seconds})) == any_found

        await database.transact(lambda connection: indexer.unfile(connection, [run.id for run in stored]))
        await texts.scrub(database)
        assert [
            (await database.fetch(select(func.count()).select_from(each)))[0][0] for each in (run_terms, run_texts)
        ] == [0, 0]
        if not database.postgres:
            assert not [
                row for row in await database.fetch(text("SELECT block FROM run_trigrams_data")) if b"fox" in row[0]
            ]
