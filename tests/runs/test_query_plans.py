"""A wrong pick of index, or the lack of one, makes every run pay for all before it."""

import json
import re
import sqlite3
from contextlib import closing

import asyncpg
import pytest
from sqlalchemy import Engine, event

from runyard.orchestrator.runs.finding import search
from runyard.v1 import orchestrator_pb2 as api
from tests.support.provider import Turn, call
from tests.support.runs import apply, at_rest, create, decide, finished, open_waits, send_event, steer

GROWING = "runs|earlier|run_log|waits|run_messages|doubts|payloads|payload_holders"
GROWING += "|turns|conversations|tool_calls|audit_log|run_terms(_\\d+)?|run_texts"
# These hold only what is unfinished.
SMALL_INDEX = r"\w+_(open|owned|in_line|premised|due|unfinished|unindexed)\b"
WHOLE_HISTORY_ON_SQLITE = re.compile(
    rf"SCAN ({GROWING})\b(?!.*{SMALL_INDEX})|SEARCH ({GROWING}) .*\(tenant=\?( AND user_id=\?)?\)"
)
# Each table, with the columns in which a copy of a row must differ.
COPIED = {
    "runs": ("id", "conversation_id", "request_key"),
    "run_log": ("run_id",),
    "run_terms": ("run_id",),
    "waits": ("id", "run_id"),
    "run_messages": ("id", "run_id"),
    "payloads": ("key",),
    "payload_holders": ("holder", "key"),
    "tool_calls": ("call_id", "run_id"),
    "conversations": ("key", "id"),
    "turns": ("conversation", "run_id"),
}
FILTERS = [
    {"agent": "patient", "agent_version": 1, "labels": {"a": "b"}, "rating": "RATING_BAD"},
    {"trigger": "daily", "state": "RUN_STATE_FAILED", "reason": "TIME_LIMIT"},
    {"since": {"seconds": 1}, "until": {"seconds": 2**32}, "purpose": "RUN_PURPOSE_ORDINARY"},
    {"query": "patient@1"},
]
COLUMNS = "SELECT column_name FROM information_schema.columns WHERE table_name = $1 ORDER BY ordinal_position"


@pytest.fixture
async def exercised(start_shop, provider, endpoint, monkeypatch):
    """Plays runs that queue, wait, write and are steered. Gives the mesh and the statements that were run."""

    monkeypatch.setattr(search, "RECENT", 1)

    async def play(stores):
        statements = {}

        def note(connection, cursor, statement, parameters, context, many):
            # Other tests' meshes may still be running in this process.
            if connection.dialect.name == ("postgresql" if stores else "sqlite"):
                statements[statement] = parameters[0] if many else parameters

        mesh = await start_shop({"limits": {"active_runs": 1}, "lease_seconds": 2, **stores})
        await apply(mesh, name="patient", tools=["refund", "wait_for_event", "sleep"])
        turns = [call("sleep", seconds=99), Turn(calls=[("wait_for_event", {"name": "x"}), ("refund", {})]), "Done."]
        provider.script, endpoint.script = turns * 3, lambda _: "long " * 2000
        event.listen(Engine, "before_cursor_execute", note)
        try:
            for name in "aab":
                run = await create(mesh, agent="patient", conversation_id=name, request_id=str(len(provider.requests)))
                await send_event(mesh, run, "x")
                await open_waits(mesh, run)
                await steer(mesh, run, "Wake up.")
                await decide(mesh, *(await at_rest(mesh, run)).waits)
                await finished(mesh, run)
            await mesh.orchestrator.RateRun(api.RateRunRequest(id=run.id, rating="RATING_BAD"))
            await mesh.orchestrator.GetRunStats(api.GetRunStatsRequest())
            for filters in FILTERS:
                await mesh.orchestrator.ListRuns(api.ListRunsRequest(**filters))
        finally:
            event.remove(Engine, "before_cursor_execute", note)
        return mesh, {statement: values for statement, values in statements.items() if re.search(GROWING, statement)}

    return play


async def test_no_statement_reads_the_whole_history_on_sqlite(exercised):
    mesh, statements = await exercised({})
    with closing(sqlite3.connect(mesh.settings.data_dir / "runyard.db")) as database:
        plans = {
            row[3]: statement
            for statement, parameters in statements.items()
            for row in database.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
        }
    assert any("runs_due" in plan for plan in plans)
    assert {plan: statement for plan, statement in plans.items() if WHOLE_HISTORY_ON_SQLITE.match(plan)} == {}


async def test_no_statement_reads_the_whole_history_on_postgres(exercised, cluster):
    """One user's history is copied to a size at which the planner's statistics decide."""
    mesh, statements = await exercised(cluster)
    await mesh.stop()
    database = await asyncpg.connect(cluster["database_url"])
    for table, unique in COPIED.items():
        names = [row[0] for row in await database.fetch(COLUMNS, table)]
        copies = [f"{name} || {'int4send(n)' if 'payload' in table and name == 'key' else 'n'}" for name in names]
        values = ", ".join(copy if name in unique else name for name, copy in zip(names, copies, strict=True))
        await database.execute(f"INSERT INTO {table} SELECT {values} FROM {table}, generate_series(1, 1000) AS n")
    await database.execute("ANALYZE")
    wasteful = {}
    for statement, parameters in statements.items():
        [[plan]] = await database.fetch(f"EXPLAIN (FORMAT JSON) {statement}", *parameters)
        for node in nodes_of(json.loads(plan)[0]["Plan"]):
            if node.get("Relation Name") in COPIED and (node["Node Type"] == "Seq Scan" or node["Plan Rows"] > 100):
                wasteful[statement] = node
    await database.close()
    assert (len(statements) > 20, wasteful) == (True, {})


def nodes_of(plan, paged=False):
    """A list that is read in its order under a limit stops with the page, however long it is."""
    paged = plan["Node Type"] == "Limit" or (paged and plan["Node Type"] in ("Index Scan", "Index Only Scan"))
    yield plan | {"Plan Rows": 0} if paged else plan
    for inner in plan.get("Plans", ()):
        yield from nodes_of(inner, paged)
