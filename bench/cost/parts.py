"""Where a run's CPU goes, by process and by part: `python -m bench.cost.parts`.

The kernel gives each thread's CPU, and py-spy's samples share out that of an event loop. Use a quiet machine: a thread
that waits for a core is sampled too.
"""

import argparse
import asyncio
import json
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from bench.cost.load import CONCURRENCY, WORKLOADS
from bench.cost.rig import Rig, cpu_ms, runyard, spawned
from runyard.mesh import SERVICES

PY_SPY = Path(sys.executable).with_name("py-spy")
WARM_UP_RUNS = 30
# A sample goes to the first of these that its innermost frame matches, or else to that of the next frame out.
PARTS = {
    "Checking requests": r"protovalidate/",
    "gRPC, on the event loop": r"grpc/|kit/rpc/",
    "SQL, on the event loop": r"sqlalchemy/|asyncpg/|kit/sql/",
    "Redis's client": r"redis[/.]",
    "Provider's SDK and HTTP": r"openai/|httpx2/|aiohttp/",
    "Reading the model's stream": r"providers/(wire|chat_stream|think_tags)|router/outbox",
    "Traces, metrics and logs": r"opentelemetry/|logging/|kit/telemetry",
    "Router": r"runyard/router/",
    "Tool service": r"runyard/tool/",
    "Memory service": r"runyard/memory/",
    "Orchestrator": r"runyard/(orchestrator|ext)/",
}
# Both are compiled, and show no frame.
NO_FRAME = "uvloop, and gRPC's compiled tasks"


def part_of(stack):
    for frame in reversed(stack.split(";")):
        for part, pattern in PARTS.items():
            if re.search(pattern, frame):
                return part
    return NO_FRAME


def shares_of(stacks, pid):
    """Of the process's main thread."""
    samples = Counter()
    for line in stacks.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if stack.startswith(f"thread ({pid})"):
            samples[part_of(stack)] += int(count)
    return {part: count / samples.total() for part, count in samples.items()} or {NO_FRAME: 1}


def thread_ms(pid):
    return Counter({each.id: 1000 * (each.user_time + each.system_time) for each in psutil.Process(pid).threads()})


def parts_of(pid, spent, stacks):
    dump = json.loads(subprocess.check_output([PY_SPY, "dump", "--json", "--pid", str(pid)]))
    of_sqlite = {each["os_thread_id"] for each in dump if "sqlite" in (each["thread_name"] or "")}
    parts = Counter({part: share * spent[pid] for part, share in shares_of(stacks, pid).items()})
    for thread in spent.keys() - {pid}:
        parts["SQLite's threads" if thread in of_sqlite else "gRPC's threads"] += spent[thread]
    return parts


async def sample(load, stacks):
    with ExitStack() as stack:
        spies = []
        for pid, path in stacks.items():
            options = ["--pid", str(pid), "--output", path, "--format", "raw", "--threads", "--full-filenames"]
            spies.append(stack.enter_context(spawned(PY_SPY, "record", *options, stdout=subprocess.PIPE)))
            await asyncio.to_thread(spies[-1].stdout.readline)
        await load()
        for spy in spies:
            spy.send_signal(signal.SIGINT)
            await asyncio.to_thread(spy.communicate)


async def measure(rig, cluster, workload, seconds):
    """Milliseconds for each run, by process and by part."""
    async with runyard(rig, cluster=cluster) as mesh:
        await mesh.drive(text=WORKLOADS["tools-burst"], runs=WARM_UP_RUNS)
        load = partial(mesh.drive, text=WORKLOADS[workload], runs=CONCURRENCY, seconds=seconds)
        before, stores = {pid: thread_ms(pid) for pid in mesh.pids}, [cpu_ms([pid]) for pid in mesh.stores]
        runs = len(await load())
        spent = {pid: thread_ms(pid) - before[pid] for pid in mesh.pids}
        stores = [cpu_ms([pid]) - earlier for pid, earlier in zip(mesh.stores, stores, strict=True)]
        # In a pass of its own, since each sample stops and wakes every thread.
        stacks = {pid: rig.new_folder() / "stacks" for pid in mesh.pids}
        await sample(load, stacks)
        by_part = Counter(dict(zip(("PostgreSQL", "Redis"), stores, strict=False)))
        by_process = by_part.copy()
        for name, pid in zip(SERVICES if cluster else ["embedded"], mesh.pids, strict=True):
            by_process[name] = spent[pid].total()
            by_part += parts_of(pid, spent[pid], stacks[pid])
    return [Counter({name: ms / runs for name, ms in each.items()}) for each in (by_process, by_part)]


async def main():
    parser = argparse.ArgumentParser(prog="python -m bench.cost.parts", description=__doc__)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--workload", choices=WORKLOADS, default="tools-burst")
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args()
    with Rig() as rig:
        tables = await measure(rig, options.cluster, options.workload, options.seconds)
    for title, table in zip(("Process", "Part"), tables, strict=True):
        print(f"\n| {title} | ms a run | Share |\n| --- | --- | --- |")
        for name, ms in table.most_common():
            print(f"| {name} | {ms:.1f} | {ms / table.total():.0%} |")


if __name__ == "__main__":
    asyncio.run(main())
