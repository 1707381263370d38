"""Lists, filters, searches and statistics, at 50,000 stored runs and at 500,000."""

import asyncio
import sqlite3
import time
from contextlib import closing

import asyncpg

from bench.cost.load import INSTRUCTIONS, prompt
from bench.scale.growth import MOST_GROWTH, compare, cpu_of
from runyard.kit.ids import first_id
from runyard.orchestrator.engine.tables import runs
from runyard.v1 import agents_pb2
from runyard.v1 import orchestrator_pb2 as api
from tests.support.runs import apply, create, finished

SEEDS, DAYS, DAY = 200, 25, 86400
ANSWERED, TOO_MANY_STEPS = prompt(chunks=2), prompt(calls=2, chunks=2)
TOPICS = ("Where is my parcel", "Refund the broken lamp", "Change the delivery address", "I forgot my password")


def filters(now):
    day = {"since": {"seconds": now - 9 * DAY}, "until": {"seconds": now - 8 * DAY}}
    failures = {"agent": "bench", "agent_version": 1, "reason": "STEP_LIMIT", "purpose": "RUN_PURPOSE_ORDINARY"}
    return {
        "all runs": {},
        "an agent's": {"agent": "shop"},
        "a version's": {"agent": "bench", "agent_version": 2},
        "a trigger's": {"trigger": "yearly"},
        "those that wait, which none does": {"state": "RUN_STATE_WAITING"},
        "those with a common label": {"labels": {"region": "eu"}},
        "the one with a label": {"labels": {"region": "eu", "ticket": "only"}},
        "bad ones": {"rating": "RATING_BAD"},
        "those that failed for a reason": {"reason": "STEP_LIMIT"},
        "the failures of an agent that has none": {"agent": "shop", "state": "RUN_STATE_FAILED"},
        "a day's": day,
        "a version's failures in a period": failures | {"since": day["since"]},
        "common text": {"query": "broken  LAMP"},
        "text in 1 run of 200": {"query": "warranty"},
        "text in one run": {"query": "zebra crossing"},
        "text in none": {"query": "absent"},
        "a version, as text": {"query": "bench@2"},
    }


# Each part is common and the whole never occurs, so no list is short. They are shown with no target.
WORST_CASES = {
    "two common labels that no run has together": {"labels": {"region": "eu", "currency": "usd"}},
    "common text and a common label that no run has together": {"labels": {"region": "eu"}, "query": "broken lamp"},
}


async def _seed(mesh):
    root = mesh.server.stubs
    trigger = {"name": "yearly", "agent": "bench", "input": ANSWERED, "schedule": {"cron": "0 0 29 2 *"}}
    await root.agents.Apply(agents_pb2.ApplyRequest(triggers=[trigger | {"overlap": "queue"}]))
    for _ in range(4):
        fired = await root.agents.RunTrigger(agents_pb2.RunTriggerRequest(name="yearly"))
        await finished(root, api.GetRunRequest(id=fired.run_id))
    for number in range(SEEDS - len((await root.orchestrator.ListRuns(api.ListRunsRequest())).runs)):
        if number == SEEDS // 2:
            await apply(root, name="bench", instructions=f"{INSTRUCTIONS} Be brief.", tools=["calculator"])
        user, fails = mesh.next_user(), number % 10 == 0
        topic = "Is it under warranty" if number == 1 else TOPICS[number % len(TOPICS)]
        run = await create(
            user,
            f"{topic}? Order {number * 7919}. {TOO_MANY_STEPS if fails else ANSWERED}",
            agent="shop" if number % 10 == 5 else "bench",
            labels={"region": "us", "currency": "usd"} if number % 2 else {"region": "eu", "currency": "eur"},
            options={"limits": {"max_steps": 1}},
        )
        await finished(user, run)
        if number % 20 == 3:
            await user.orchestrator.RateRun(api.RateRunRequest(id=run.id, rating="RATING_BAD"))
    await root.orchestrator.GetRunStats(api.GetRunStatsRequest())


def _copying(times, now, postgres):
    """Spreads copies of all runs and their index rows evenly over the days before, with totals for each day."""
    moments = [now - DAY - (DAYS - 1) * DAY * (times - n) / times for n in range(1, times)]
    copies = ", ".join(f"('{first_id('run', moment)}', {moment + 1}, {round(moment * 1e6) << 8})" for moment in moments)
    days = ", ".join(f"('{time.strftime('%F', time.gmtime(now - n * DAY))}')" for n in range(1, DAYS + 1))
    changed = {"id": "start || substr(id, 19)", "conversation_id": "start || id", "request_key": "NULL"}
    values = ", ".join((changed | {"ended_at": "ended"}).get(name, name) for name in runs.columns.keys())  # noqa: SIM118
    sums = "succeeded, failed, cancelled, unpriced, rated_good, rated_bad, active_seconds, cost_usd"
    return f"""
        CREATE TEMPORARY TABLE copies (start TEXT, ended DOUBLE PRECISION, first_number BIGINT);
        INSERT INTO copies VALUES {copies};
        CREATE TEMPORARY TABLE days (past TEXT); INSERT INTO days VALUES {days};
        INSERT INTO runs ({", ".join(runs.columns.keys())}) SELECT {values} FROM copies, runs ORDER BY 1;
        INSERT INTO run_terms SELECT term, start || substr(run_id, 19) FROM run_terms, copies ORDER BY 1, 2;
        INSERT INTO run_texts (number, run_id, text, trigrams)
            SELECT first_number + place, start || substr(run_id, 19), text, trigrams
            FROM copies, (SELECT *, rank() OVER (ORDER BY substr(run_id, 19)) AS place FROM run_texts) AS seeds
            ORDER BY 1;
        INSERT INTO run_totals (tenant, user_id, day, agent, agent_version, reason, {sums})
            SELECT tenant, user_id, past, agent, agent_version, reason, {sums} FROM run_totals, days;
        {"" if postgres else "INSERT INTO run_trigrams (run_trigrams) VALUES ('rebuild');"}
    """


async def _fill(mesh, times, now):
    await _seed(mesh)
    settings = mesh.server.settings
    if "database_url" in settings:
        connection = await asyncpg.connect(settings["database_url"])
        await connection.execute(f"DROP INDEX run_trigrams; {_copying(times, now, postgres=True)}")
        await connection.execute("CREATE INDEX run_trigrams ON run_texts USING gin (trigrams)")
        await connection.execute("VACUUM ANALYZE")
        await connection.close()
    else:

        def copy():
            with closing(sqlite3.connect(settings["data_dir"] / "runyard.db", timeout=60)) as connection:
                connection.executescript(_copying(times, now, postgres=False))
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

        await asyncio.to_thread(copy)
    user, labels = mesh.users[0], {"region": "eu", "ticket": "only"}
    await finished(user, await create(user, f"A zebra crossing. {ANSWERED}", agent="bench", labels=labels))


async def finding(lab):
    """Finding runs among 10x as many."""
    times, now = max(2, lab.sized(50_000 // SEEDS)), int(time.time())
    lab.say(f"From {times * SEEDS:,} stored runs to {10 * times * SEEDS:,}; a ratio may be {MOST_GROWTH}x")
    async with lab.mesh() as small, lab.mesh() as large:
        await _fill(small, times, now)
        await _fill(large, 10 * times, now)

        async def measure(title, method, request, member=False, judged=True):
            def call(mesh):
                return getattr((mesh.users[0] if member else mesh.server.stubs).orchestrator, method)(request)

            sizes = [len(getattr(await call(mesh), "runs", ())) for mesh in (small, large)]
            title += f" ({sizes[0]} and {sizes[1]} listed)" * (method == "ListRuns")
            repeats = 30 if judged else 2
            await compare(lab, title, lambda mesh: cpu_of(mesh, lambda: call(mesh), repeats), small, large, judged)

        for cases, judged in ((filters(now), True), (WORST_CASES, False)):
            for title, given in cases.items():
                await measure(f"A page of {title}", "ListRuns", api.ListRunsRequest(**given), judged=judged)
        await measure("A page of a member's runs", "ListRuns", api.ListRunsRequest(), member=True)
        await measure("A member's search", "ListRuns", api.ListRunsRequest(query="absent"), member=True)
        await measure("The tenant's statistics", "GetRunStats", api.GetRunStatsRequest())
        await measure("A member's statistics", "GetRunStats", api.GetRunStatsRequest(), member=True)
