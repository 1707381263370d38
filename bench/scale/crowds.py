"""Many runs at once: active, and arriving too fast."""

import asyncio
import itertools
import time
from collections import Counter
from statistics import median, quantiles

import aiohttp
import grpc

from bench.cost.load import CHUNKS, CONCURRENCY, PACE_SECONDS, TOKEN, checked_run, prompt
from bench.cost.rig import rss_mib
from bench.scale.common import TOOLS_RUN
from runyard.v1 import run_pb2
from tests.support.runs import create, finished

MOST_KIB_EACH, GATHERING_SECONDS = 200, 180
LEAST_GOODPUT, QUICK_SECONDS = 0.8, 1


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
            lab.say(f"{together:,} of {count:,} were mid-answer together, at {each:.0f} KiB each", together == count)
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


class Arrivals:
    """Tools runs. One in `every` is created and then watched, which shows its wait to be accepted; the rest stream."""

    def __init__(self, mesh, every):
        self._mesh, self._streams = mesh, itertools.cycle([False, *[True] * (every - 1)])
        self.fates, self.replies, self.successes, self.failures = Counter(), [], [], 0

    async def one(self):
        if next(self._streams):
            await checked_run(self._mesh.stream, TOOLS_RUN)
            self.successes.append(time.monotonic())
        else:
            await self._create_and_watch()

    async def _create_and_watch(self):
        user, started = self._mesh.next_user(), time.monotonic()
        try:
            run = await create(user, TOOLS_RUN, agent="bench")
        except grpc.aio.AioRpcError as error:
            self.fates[f"refused with {error.code().name}"] += 1
            self.failures += error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED
            return
        finally:
            self.replies.append(time.monotonic() - started)
        self.fates["queued" if run.state == run_pb2.RUN_STATE_QUEUED else "started at once"] += 1
        if (await finished(user, run)).output.strip() == (TOKEN * CHUNKS).strip():
            self.successes.append(time.monotonic())
        else:
            self.failures += 1

    def goodput(self, start, end):
        return sum(start <= moment < end for moment in self.successes) / (end - start)


async def _peak(mesh, every, callers, seconds):
    arrivals, start = Arrivals(mesh, every), time.monotonic()

    async def caller():
        while time.monotonic() < start + seconds:
            await arrivals.one()

    await asyncio.gather(*(caller() for _ in range(callers)))
    return arrivals.goodput(start, time.monotonic())


async def overload(lab):
    """Twice the load that it can serve, nine runs in ten through StreamRun."""
    await _overload(lab, every=10)


async def overload_watched(lab):
    """The same, with CreateRun and then WatchRun for each run."""
    await _overload(lab, every=1)


async def _overload(lab, every):
    seconds = lab.sized(30)
    async with lab.mesh() as mesh:
        peak = max([await _peak(mesh, every, lab.sized(callers), lab.sized(10)) for callers in (CONCURRENCY, 50)])
        arrivals, start = Arrivals(mesh, every), time.monotonic()
        async with asyncio.TaskGroup() as group:
            # An open loop: each arrives at its time, however the others fare.
            for number in range(max(2, round(2 * peak * seconds))):
                await asyncio.sleep(start + number / (2 * peak) - time.monotonic())
                group.create_task(arrivals.one())
        drained = time.monotonic() - start - seconds
    goodput = arrivals.goodput(start, start + seconds)
    late = arrivals.goodput(start + seconds / 2, start + seconds)
    slowest = quantiles(arrivals.replies, n=100, method="inclusive")[-1]
    lab.say(f"Its peak is {peak:.1f} runs a second, so {2 * peak:.1f} arrived each second for {seconds} s")
    lab.say(
        f"Goodput was {goodput / peak:.0%} of the peak ({late / peak:.0%} in the second half); "
        f"at least {LEAST_GOODPUT:.0%}",
        goodput / peak >= LEAST_GOODPUT,
    )
    lab.say(", ".join(f"{count} {fate}" for fate, count in arrivals.fates.items()) + f"; {drained:.0f} s to drain")
    lab.say(
        f"Accepted or refused in {median(arrivals.replies):.2f} s at the median, and {slowest:.2f} s at the 99th "
        f"percentile; at most {QUICK_SECONDS} s",
        slowest <= QUICK_SECONDS,
    )
    lab.say(f"{arrivals.failures} failed", not arrivals.failures)
