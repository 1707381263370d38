"""Whether anything grows under a long mixed load."""

import asyncio
import random
import time
from collections import Counter
from statistics import median

import grpc

from bench.cost.load import CONCURRENCY, PACE_SECONDS, checked_run, prompt
from bench.cost.rig import family, rss_mib
from bench.scale.common import TOOLS_RUN, waiting_run
from runyard.kit.rpc.transport import LOCAL_OPTIONS
from tests.support.mesh import Stubs
from tests.support.runs import cancel, create, decide, finished, state, until, watch

SAMPLES = 20
# How far the last quarter's median may lie above the second quarter's. The first is left for caches to fill.
ALLOWED_GROWTH = {"RSS, MiB": 10, "Threads": 2, "File descriptors": 5, "Tasks": 2}
PACED_RUN = prompt(calls=1, pace=PACE_SECONDS, chunks=100)


async def plain(mesh, user):
    await checked_run(mesh.stream, TOOLS_RUN)


async def cancelled(mesh, user):
    run = await create(user, PACED_RUN, agent="bench")
    await asyncio.sleep(random.uniform(0, 0.5))
    await cancel(user, run)
    assert state(await finished(user, run)) in ("CANCELLED", "SUCCEEDED")


async def decided(mesh, user):
    run, approval = await waiting_run(user)
    decision, ending = random.choice([("APPROVE", "SUCCEEDED"), ("REJECT", "CANCELLED")])
    await decide(user, approval, decision)
    assert state(await finished(user, run)) == ending


async def watched_slowly(mesh, user):
    async def slowly(text):
        async for piece in mesh.stream(text):
            yield piece
            await asyncio.sleep(0.05)

    await checked_run(slowly, PACED_RUN)


async def abandoned(mesh, user):
    """Its watcher's connection closes in the middle of the run."""
    run = await create(user, PACED_RUN, agent="bench")
    options = [*LOCAL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(mesh.server.address, options) as channel:
        await until(watch(Stubs(channel, user.key), run), "tool_finished")
    assert state(await finished(user, run)) == "SUCCEEDED"


async def _sample(lab, mesh):
    processes = family(mesh.pids)
    return {
        "RSS, MiB": round(rss_mib(mesh.pids)),
        "Threads": sum(process.num_threads() for process in processes),
        "File descriptors": sum(process.num_fds() for process in processes),
        "Tasks": await lab.tasks(mesh),
    }


async def soak(lab):
    """Runs with cancels, approvals, and slow or vanishing watchers, sampled in the pauses between waves."""
    done, samples = Counter(), []
    async with lab.mesh() as mesh:

        async def caller(deadline):
            while time.monotonic() < deadline:
                kind = random.choice([plain, cancelled, decided, watched_slowly, abandoned])
                await kind(mesh, mesh.next_user())
                done[kind.__name__.replace("_", " ")] += 1

        started = time.monotonic()
        for number in range(1, SAMPLES + 1):
            deadline = started + lab.options.minutes * 60 * number / SAMPLES
            await asyncio.gather(*(caller(deadline) for _ in range(lab.sized(2 * CONCURRENCY))))
            await asyncio.sleep(1)
            samples.append(await _sample(lab, mesh))
            figures = "; ".join(f"{name}: {value}" for name, value in samples[-1].items())
            lab.say(f"{(time.monotonic() - started) / 60:.1f} min, {done.total():,} runs. {figures}")
    lab.say("Runs: " + ", ".join(f"{count:,} {kind}" for kind, count in done.items()))
    quarter = SAMPLES // 4
    for name, allowed in ALLOWED_GROWTH.items():
        values = [sample[name] for sample in samples]
        early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
        lab.say(
            f"{name}: {early} in the second quarter, {late} in the last; at most {allowed} more",
            late - early <= allowed,
        )
