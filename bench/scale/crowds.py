"""Many active runs at once."""

import asyncio
import time

import aiohttp

from bench.cost.load import PACE_SECONDS, checked_run, prompt
from bench.cost.rig import rss_mib

MOST_KIB_EACH, GATHERING_SECONDS = 150, 180


async def _crowd(lab, held):
    count, text = lab.sized(1000), prompt(calls=3, pace=PACE_SECONDS, held=held)
    async with lab.mesh() as mesh, aiohttp.ClientSession(lab.rig.provider) as provider:
        before = peak = rss_mib(mesh.pids)
        started, together = time.monotonic(), 0
        tasks = [asyncio.create_task(checked_run(mesh.stream, text)) for _ in range(count)]
        if held:
            while together < count and time.monotonic() < started + GATHERING_SECONDS:
                await asyncio.sleep(0.2)
                together = int(await (await provider.get("/held")).text())
            each = (rss_mib(mesh.pids) - before) * 1024 / count
            lab.say(f"{together:,} of {count:,} were mid-answer together", together == count)
            lab.say(f"In mid-answer each took {each:.0f} KiB, of {MOST_KIB_EACH}", each <= MOST_KIB_EACH)
        while not all(task.done() for task in tasks):
            peak = max(peak, rss_mib(mesh.pids))
            (await provider.post("/release")).release()
            await asyncio.sleep(0.2)
    failures = [task.exception() for task in tasks if task.exception()]
    each = (peak - before) * 1024 / count
    ending = f"All ended in {time.monotonic() - started:.0f} s, and {len(failures)} failed"
    lab.say(ending + (f", the first with {failures[0]!r}" if failures else ""), not failures)
    lab.say(
        f"RSS went from {before:.0f} MiB to {peak:.0f}: {each:.0f} KiB each, of {MOST_KIB_EACH}", each <= MOST_KIB_EACH
    )


async def concurrent(lab):
    """1,000 paced tools runs, all streamed at once from one replica."""
    await _crowd(lab, held=False)


async def held(lab):
    """The same, but the provider holds each answer after its first token until all 1,000 are that far."""
    await _crowd(lab, held=True)
