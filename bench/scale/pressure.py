"""More runs than there is room for: what still gets done, and how a light user fares meanwhile."""

import asyncio
import functools
import itertools
import time
from collections import Counter
from contextlib import AsyncExitStack
from statistics import median

import aiohttp
import grpc

from bench.cost.load import CHUNKS, CONCURRENCY, PACE_SECONDS, TOKEN, checked_run, prompt
from bench.cost.rig import cpu_ms
from bench.scale.common import TOOLS_RUN, multiply_rows
from runyard.orchestrator.engine.tables import run_log, runs
from runyard.v1 import run_pb2
from tests.support.mesh import Stubs
from tests.support.processes import Server
from tests.support.runs import apply, create

ANSWER = (TOKEN * CHUNKS).strip()
FLOOD, SPREAD, LIGHT_RUNS = 1000, 50, 20
MOST_RATIO, QUICK_SECONDS, MOST_GROWTH = 3, 0.1, 1.5


class Load:
    """Streamed tools runs from these users in turn. Each has a request id, as the client's do. None is retried."""

    def __init__(self, users):
        self._users, self._ids = itertools.cycle(users), itertools.count(time.time_ns())
        self.successes, self.refusals, self.failures, self.takeovers = [], [], Counter(), 0

    async def one(self):
        request = run_pb2.CreateRunRequest(agent="bench", input=TOOLS_RUN, request_id=str(next(self._ids)))
        started, call = time.monotonic(), next(self._users).orchestrator.StreamRun(request)
        try:
            while not (event := await call.read()).HasField("run_finished"):
                pass
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                self.refusals.append((started, time.monotonic() - started))
            else:
                self.failures[error.code().name] += 1
            return
        run = event.run_finished.run
        self.takeovers += run.takeovers
        if run.output.strip() == ANSWER:
            self.successes.append(time.monotonic())
        else:
            self.failures[run.error.reason or "a wrong answer"] += 1

    def goodput(self, start, end):
        return sum(start <= moment < end for moment in self.successes) / (end - start)


async def _peak(users, seconds):
    """The best goodput of a few callers and of many, who each wait for one run before they send the next."""

    async def closed_loop(callers):
        load, start = Load(users), time.monotonic()

        async def caller():
            while time.monotonic() < start + seconds:
                await load.one()

        await asyncio.gather(*(caller() for _ in range(callers)))
        return load.goodput(start, time.monotonic())

    return max([await closed_loop(callers) for callers in (CONCURRENCY, 5 * CONCURRENCY)])


async def _overload(lab, users, pids, times, seconds, least=None):
    peak = await _peak(users, lab.sized(5))
    load, sent, start, cpu = Load(users), 0, time.monotonic(), cpu_ms(pids)
    async with asyncio.TaskGroup() as group:
        # An open loop: each arrives at its time, however the others fare.
        while (passed := time.monotonic() - start) < seconds:
            for _ in range(due := int(passed * times * peak) - sent):
                group.create_task(load.one())
            sent += due
            await asyncio.sleep(0.005)
        end, cpu, done = time.monotonic(), cpu_ms(pids) - cpu, len(load.successes)
    whole = load.goodput(start, end) / peak
    lab.say(f"Its peak is {peak:.1f} runs a second, and {sent / seconds:.0f} arrived each second for {seconds} s")
    lab.say(
        f"Goodput was {whole:.0%} of the peak" + (f"; at least {least:.0%}" if least else ""), least and whole >= least
    )
    if load.refusals:
        full, waits = min(load.refusals)[0], sorted(wait for _, wait in load.refusals)
        lab.say(f"The queue was full after {full - start:.0f} s, and then it was {load.goodput(full, end) / peak:.0%}")
        slowest = waits[len(waits) * 99 // 100]
        lab.say(f"{len(waits):,} were refused, in {median(waits) * 1000:.0f} ms, and 99% within {slowest * 1000:.0f}")
    lab.say(f"{cpu / done:.1f} ms of CPU went into each that ended; the rest took {time.monotonic() - end:.0f} s")
    lab.say(f"{load.failures.total()} failed {dict(load.failures) or ''}".strip(), not load.failures)
    lab.say(f"{load.takeovers} were taken from a living owner", not load.takeovers)


async def twice(lab):
    """Twice the load that it can serve."""
    async with lab.mesh() as mesh:
        await _overload(lab, mesh.users, mesh.pids, 2, lab.sized(45), least=0.9)


async def tenfold(lab):
    """Ten times the load that it can serve."""
    async with lab.mesh() as mesh:
        await _overload(lab, mesh.users, mesh.pids, 10, lab.sized(45), least=0.75)


async def twice_on_two(lab):
    """Twice the load that two whole replicas on PostgreSQL and Redis can serve."""
    shared = {"database_url": lab.rig.postgres.new_database(), "redis_url": lab.rig.redis.url}
    shared["auth"] = {"admin_key": "bench-root-key", "mesh_secret": "bench-mesh-secret"}
    async with lab.mesh(**shared) as mesh, AsyncExitStack() as stack:
        alike = {key: value for key, value in mesh.server.settings.items() if key not in ("grpc", "http", "data_dir")}
        second = await stack.enter_async_context(Server(lab.rig.new_folder(), **alike))
        users = [each for user in mesh.users for each in (user, Stubs(second.channel, user.key))]
        await _peak(users, 1)
        await _overload(lab, users, [*mesh.pids, second.process.pid], 2, lab.sized(25))


async def _first_tokens(mesh, users):
    """For each of these users, who take turns."""
    waits = {name: [] for name in users}
    for name, user in [*users.items()] * LIGHT_RUNS:
        waits[name].append(await checked_run(functools.partial(mesh.stream, user=user), prompt(chunks=5)))
        await asyncio.sleep(0.03)
    return waits


async def _gauges(mesh, *names):
    async with aiohttp.ClientSession() as http, http.get(f"{mesh.server.http}/metrics") as reply:
        lines = (await reply.text()).splitlines()
    return [sum(float(line.split()[-1]) for line in lines if line.startswith(name)) for name in names]


async def _beside_a_flood(lab, text, spread=1, settled=lambda: asyncio.sleep(2)):
    async with lab.mesh() as mesh:
        root = mesh.server.stubs
        service, stranger = await root.user("backend", "service"), await root.user("olga", "admin", "other")
        await apply(stranger, name="bench", tools=["calculator"])
        light = {
            "the same key": service.acting_for("ann"),
            "the same tenant": mesh.users[0],
            "another tenant": stranger,
        }
        idle = {name: median(waits) for name, waits in (await _first_tokens(mesh, light)).items()}
        flooders = itertools.cycle([service.acting_for(f"flooder-{number}") for number in range(spread)])
        started = time.monotonic()
        flood = await asyncio.gather(*(create(next(flooders), text, agent="bench") for _ in range(lab.sized(FLOOD))))
        lab.say(f"{len(flood):,} runs were accepted in {time.monotonic() - started:.1f} s")
        await settled()
        flooded = await _first_tokens(mesh, light)
        active, left = await _gauges(mesh, "runyard_runs_active", "runyard_queue_length")
        lab.say(f"After the last of the light runs, {active:.0f} were active and {left:.0f} queued", active > 0)
        for name, waits in flooded.items():
            most = max(MOST_RATIO * idle[name], QUICK_SECONDS)
            lab.say(
                f"A user of {name}: {median(waits) * 1000:.0f} ms to the first token, and {max(waits) * 1000:.0f} at "
                f"worst, where it was {idle[name] * 1000:.0f} when idle; at most {most * 1000:.0f}",
                median(waits) <= most,
            )


async def beside_slow(lab):
    """A light user's first token, beside one whose 1,000 runs the provider holds in mid-answer."""
    async with aiohttp.ClientSession(lab.rig.provider) as provider:

        async def all_held():
            async with asyncio.timeout(180):
                while int(await (await provider.get("/held")).text()) < lab.sized(FLOOD):
                    await asyncio.sleep(0.2)

        await _beside_a_flood(lab, prompt(held=True), settled=all_held)
        (await provider.post("/release")).release()


async def beside_hungry(lab):
    """The same, beside 1,000 tools runs that take all the CPU."""
    await _beside_a_flood(lab, TOOLS_RUN)


async def beside_spread(lab):
    """The same, with paced tools runs that are spread over 50 users."""
    await _beside_a_flood(lab, prompt(calls=3, pace=PACE_SECONDS), SPREAD)


async def queued(lab):
    """The CPU of a run that is claimed from a queue of 10,000, over one from a queue of 300."""
    costs = []
    for length in (lab.sized(300), lab.sized(10_000)):
        async with lab.mesh(limits={"active_runs": CONCURRENCY}) as mesh, aiohttp.ClientSession() as http:
            for text in (*[prompt(held=True)] * CONCURRENCY, TOOLS_RUN):
                run = await create(mesh.users[0], text, agent="bench")
            await multiply_rows(mesh, length, {runs: f"id = '{run.id}'", run_log: f"run_id = '{run.id}'"})
            await asyncio.sleep(2)
            processes, finished = [*mesh.pids, *mesh.stores], "runyard_runs_finished_total"
            cpu, before = cpu_ms(processes), await _gauges(mesh, finished)
            (await http.post(f"{lab.rig.provider}/release")).release()
            while (done := (await _gauges(mesh, finished))[0] - before[0]) < lab.sized(200):
                await asyncio.sleep(0.5)
            costs.append((cpu_ms(processes) - cpu) / done)
    few, many = costs
    lab.say(f"{many:.1f} ms, and {few:.1f} ms: {many / few:.2f}x; at most {MOST_GROWTH}x", many / few <= MOST_GROWTH)
