"""What the experiments share."""

import os
import signal
import sqlite3
from contextlib import asynccontextmanager, closing
from pathlib import Path

import asyncpg

from bench.cost.load import INSTRUCTIONS, WORKLOADS, prompt
from bench.cost.rig import runyard
from runyard.kit.tables import audit_log
from runyard.memory.tables import conversations, turns
from runyard.orchestrator.engine.tables import run_log, runs, waits
from tests.support.mesh import eventually
from tests.support.runs import apply, create, until, watch

TOOLS_RUN = WORKLOADS["tools-burst"]
REFUND_RUN = prompt(calls=1, tool="refund")
# The columns that must differ between a row and its copies.
NAMING_COLUMNS = {
    runs: ("id", "conversation_id"),
    run_log: ("run_id",),
    waits: ("id", "run_id"),
    conversations: ("key", "id"),
    turns: ("conversation", "run_id"),
    audit_log: ("id",),
}


class Lab:
    def __init__(self, rig, options):
        self.rig, self.options, self.missed = rig, options, 0
        self._task_counts = rig.new_folder()

    def sized(self, amount):
        return max(1, round(amount * self.options.size))

    def say(self, finding, met=None):
        """A finding with no target has no verdict."""
        self.missed += met is False
        print(f"- {finding}" + {None: "", True: ": met", False: ": **missed**"}[met], flush=True)

    @asynccontextmanager
    async def mesh(self, cluster=False, **settings):
        """A warm Runyard. Its agent `shop` has a tool that needs approval, and `long` may take many steps."""
        env = {"PYTHONPATH": str(Path(__file__).with_name("probe")), "TASK_COUNTS": str(self._task_counts)}
        tools = {"http": [{"name": "refund", "url": f"{self.rig.provider}/refund"}]}
        async with runyard(self.rig, cluster or self.options.cluster, env, tools=tools, **settings) as mesh:
            root, limits = mesh.server.stubs, {"max_steps": 1000, "max_tool_calls": 1000}
            await apply(root, name="shop", instructions=INSTRUCTIONS, tools=["refund"])
            await apply(root, name="long", instructions=INSTRUCTIONS, tools=["calculator"], limits=limits)
            await mesh.drive(text=TOOLS_RUN, runs=self.sized(20))
            yield mesh

    async def tasks(self, mesh):
        """The asyncio tasks in its processes, as the probe counts them."""
        total = 0
        for pid in mesh.pids:
            (path := self._task_counts / str(pid)).write_text("")
            os.kill(pid, signal.SIGUSR1)
            total += int(await eventually(path.read_text))
        return total


async def waiting_run(user):
    """A run that has stopped for approval, and that approval."""
    run = await create(user, REFUND_RUN, agent="shop")
    events = await until(stream := watch(user, run), "run_waiting")
    stream.cancel()
    return run, next(event.approval_requested.approval for event in events if event.HasField("approval_requested"))


def _copying(table, times, where):
    names = table.columns.keys()
    values = [f"{name} || '-' || n" if name in NAMING_COLUMNS[table] else name for name in names]
    return (
        f"WITH RECURSIVE copies(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM copies WHERE n < {times}) "
        f"INSERT INTO {table.name} ({', '.join(names)}) "
        f"SELECT {', '.join(values)} FROM {table.name}, copies WHERE n <= {times} AND {where}"
    )


async def multiply_rows(mesh, times, only=None):
    """Copies real rows until there are `times` as many. `only` gives some tables, each with a condition."""
    only = only or dict.fromkeys(NAMING_COLUMNS, "TRUE")
    script = ";".join(_copying(table, times, where) for table, where in only.items())
    settings = mesh.server.settings
    if "database_url" in settings:
        connection = await asyncpg.connect(settings["database_url"])
        await connection.execute(script)
        # As autovacuum would have, had the rows come one by one.
        await connection.execute("VACUUM ANALYZE")
        await connection.close()
    else:
        with closing(sqlite3.connect(settings["data_dir"] / "runyard.db", timeout=60)) as connection:
            connection.executescript(script)
