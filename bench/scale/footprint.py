"""What one tools run asks of PostgreSQL and Redis."""

import asyncio
import time
from collections import Counter

import asyncpg
import redis

from bench.cost.rig import SETTLE_SECONDS
from bench.scale.common import TOOLS_RUN

# Rarer statements and commands are left out of the lists, but not out of the totals.
LISTED_FROM = 0.05
STATEMENTS = """
    SELECT query, calls FROM pg_stat_statements JOIN pg_database ON dbid = oid
    WHERE datname = current_database() AND query NOT LIKE '%pg\\_stat%'
"""
BYTES = """
    SELECT pg_current_wal_insert_lsn() - '0/0', sum(pg_table_size(relid) + pg_indexes_size(relid))
    FROM pg_stat_user_tables
"""


async def _counters(database, cache):
    counters = Counter()
    for query, calls in await database.fetch(STATEMENTS):
        counters["statements", " ".join(query.split())[:100]] += calls
    for name, stats in cache.info("commandstats").items():
        if name != "cmdstat_info":
            counters["Redis commands", name.removeprefix("cmdstat_")] = stats["calls"]
    counters["bytes", "of WAL"], counters["bytes", "of tables and indexes"] = map(int, await database.fetchrow(BYTES))
    counters["bytes", "sent to Redis"] = cache.info("stats")["total_net_input_bytes"]
    return counters


async def _during(work, database, cache):
    """What the counters gained, and the seconds that it took."""
    before, started = await _counters(database, cache), time.monotonic()
    await work
    await asyncio.sleep(SETTLE_SECONDS)
    return await _counters(database, cache) - before, time.monotonic() - started


async def footprint(lab):
    """Statements, bytes and Redis commands for each tools run on the cluster, less the idle rate."""
    postgres, count = lab.rig.postgres, lab.sized(200)
    server = await asyncpg.connect(postgres.url("postgres"))
    await server.execute("ALTER SYSTEM SET shared_preload_libraries = pg_stat_statements")
    await server.close()
    postgres.stop()
    postgres.start()
    async with lab.mesh(cluster=True) as mesh:
        database = await asyncpg.connect(mesh.server.settings["database_url"])
        await database.execute("CREATE EXTENSION pg_stat_statements")
        with redis.Redis(port=lab.rig.redis.port) as cache:
            await asyncio.sleep(lab.sized(2))
            idle, idle_seconds = await _during(asyncio.sleep(lab.sized(5)), database, cache)
            busy, seconds = await _during(mesh.drive(text=TOOLS_RUN, runs=count), database, cache)
        await database.close()
    each = Counter({key: (busy[key] - idle[key] * seconds / idle_seconds) / count for key in busy})
    for kind in ("statements", "Redis commands"):
        total, at_rest = (sum(value for key, value in some.items() if key[0] == kind) for some in (each, idle))
        lab.say(f"{total:.1f} {kind} for each run, and {at_rest / idle_seconds:.1f} a second when idle")
        for counts, divisor, unit in ((each, 1, "a run"), (idle, idle_seconds, "an idle second")):
            for (of_kind, name), value in counts.most_common():
                if of_kind == kind and value / divisor >= LISTED_FROM:
                    print(f"  - {value / divisor:.2f} in {unit}: `{name}`")
    for (kind, name), value in each.items():
        if kind == "bytes":
            lab.say(f"{value:,.0f} bytes {name} for each run")
