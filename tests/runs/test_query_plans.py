"""SQLite has no statistics, so it picks an index by its shape. A wrong pick makes every run pay for all before it."""

import re
import sqlite3
from contextlib import closing

from sqlalchemy import Engine, event

from tests.support.provider import call
from tests.support.runs import create, decide, finished, pending

GROWING = (
    "runs|earlier|run_log|waits|run_messages|doubts|payloads|payload_holders|turns|conversations|tool_calls|audit_log"
)
WHOLE_HISTORY = re.compile(
    rf"SCAN ({GROWING})\b(?!.*(_open|_premised|_due))|SEARCH ({GROWING}) .*\(tenant=\?( AND user_id=\?)?\)"
)


async def test_no_statement_of_a_run_or_a_sweep_reads_the_whole_history(start_shop, provider):
    statements = {}

    def note(connection, cursor, statement, parameters, *_):
        statements[statement] = parameters

    mesh = await start_shop({"limits": {"active_runs": 1}, "lease_seconds": 2})
    provider.by_turn(call("refund"), "Done.")
    event.listen(Engine, "before_cursor_execute", note)
    try:
        for run in [await create(mesh, agent="shop", conversation_id=name, request_id=name * 2) for name in "abc"]:
            await decide(mesh, *await pending(mesh, run))
            await finished(mesh, run)
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    with closing(sqlite3.connect(mesh.settings.data_dir / "runyard.db")) as database:
        plans = {
            row[3]: statement
            for statement, parameters in statements.items()
            for row in database.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
        }
    assert any("runs_due" in plan for plan in plans)
    assert {plan: statement for plan, statement in plans.items() if WHOLE_HISTORY.match(plan)} == {}
