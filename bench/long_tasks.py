"""What a step costs as a run grows, and what a turn costs after an image, on a real server with SQLite.

Usage: python -m bench.long_tasks
"""

import asyncio
import os
import re
import sqlite3
import statistics
import tempfile
import time
from contextlib import asynccontextmanager, closing
from itertools import pairwise
from pathlib import Path

import psutil

from tests.support.endpoint import ToolEndpoint
from tests.support.long_tasks import is_summary, page, share_that_extend
from tests.support.processes import Server
from tests.support.provider import ScriptedProvider, call
from tests.support.runs import apply, of_kind

RESULT_BYTES, WINDOW_TOKENS, IMAGE_BYTES, KIB = 30_000, 128_000, 5 * 2**20, 1024


def stored_bytes(folder):
    with closing(sqlite3.connect(next(Path(folder).rglob("runyard.db")))) as database:
        pages, free, size = (
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
    return (pages - free) * size


@asynccontextmanager
async def serving():
    """Gives stubs, the provider, and a function that reads the clock, the server's CPU time and the database's size."""
    with tempfile.TemporaryDirectory() as folder:
        async with (
            ScriptedProvider(lambda _: "Fine.") as provider,
            ToolEndpoint(lambda request: page(request.json["page"], RESULT_BYTES)) as endpoint,
            Server(
                folder,
                **provider.settings,
                model_limits={"mock/model": {"context_window": WINDOW_TOKENS}},
                tools={"http": [endpoint.tool("read", effect="read", approval="none")]},
            ) as server,
        ):
            await apply(server.stubs, name="desk", tools=["read"], limits={"max_steps": 1000, "max_tool_calls": 1000})
            await server.stubs.run(agent="desk")
            process = psutil.Process(server.process.pid)
            yield server.stubs, provider, lambda: (time.monotonic(), sum(process.cpu_times()[:2]), stored_bytes(folder))


async def long_run(results):
    async with serving() as (stubs, provider, reading):

        def script(body):
            if is_summary(body):
                return f"{len(provider.received)} requests so far. " + "A summary of the usual length. " * 200
            last = re.search(r"FACT-(\d+)c$", body["messages"][-1]["content"])
            return call("read", page=number) if (number := int(last[1]) + 1 if last else 0) < results else "All read."

        provider.script = script
        provider.received.clear()
        before = reading()
        events = await stubs.events(agent="desk")
        seconds, cpu, size = ((end - start) / results for start, end in zip(before, reading(), strict=True))
        assert events[-1].run_finished.run.output == "All read."
        cuts, share = len(of_kind(events, "context_compacted")), share_that_extend(provider.requests)
        step = f"{seconds * 1000:.0f} ms, {cpu * 1000:.0f} ms of CPU and {size / KIB:.1f} KiB"
        print(f"{results} results: a step takes {step}; {cuts} cuts; {share:.0%} of requests extend the one before")


async def ten_turns(image_bytes):
    async with serving() as (stubs, _, reading):
        image = {"name": "a.png", "media_type": "image/png", "data": os.urandom(image_bytes)}
        await stubs.run("Look.", agent="desk", conversation_id="c", attachments=[image] if image_bytes else [])
        readings = [reading()]
        for _ in range(10):
            await stubs.run("Thanks.", agent="desk", conversation_id="c")
            readings.append(reading())
        seconds = statistics.median(after[0] - before[0] for before, after in pairwise(readings))
        _, cpu, size = (end - start for start, end in zip(readings[0], readings[-1], strict=True))
        print(
            f"Ten turns after an image of {image_bytes // KIB} KiB: {size / KIB:.0f} KiB in all; "
            f"each takes {seconds * 1000:.0f} ms, and {cpu * 100:.0f} ms of CPU"
        )


async def main():
    for image_bytes in (0, IMAGE_BYTES):
        await ten_turns(image_bytes)
    for results in (60, 600):
        await long_run(results)


if __name__ == "__main__":
    asyncio.run(main())
