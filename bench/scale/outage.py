"""A provider that turns every request away for 90 s."""

import asyncio
import time
from statistics import median

from bench.cost.rig import cpu_ms
from runyard.kit.messages import seconds_of
from tests.support.provider import ScriptedProvider, Turn
from tests.support.runs import all_events, apply, create, state

RUNS, SECONDS = 200, 90
# Tasks and requests are counted from here on, once the runs that were already sending have been refused.
SETTLING_SECONDS = 10
MOST_PROBES_PER_SECOND, LATEST_RETURN_SECONDS = 0.5, 20


async def _outage(lab, status):
    count, seconds, refused, served = lab.sized(RUNS), max(lab.sized(SECONDS), 2 * SETTLING_SECONDS), [], []
    ends_at = float("inf")

    def script(_):
        is_down = time.time() < ends_at
        (refused if is_down else served).append(time.time())
        return Turn(status=status) if is_down else "Back."

    async with ScriptedProvider(script) as provider, lab.mesh(providers=provider.settings["providers"]) as mesh:
        await apply(mesh.server.stubs, name="unlucky", model=["mock/model"])
        idle, began = min([await lab.tasks(mesh) for _ in range(5)]), time.time()
        ends_at, users = began + seconds, [mesh.next_user() for _ in range(count)]
        runs = await asyncio.gather(*(create(user, agent="unlucky") for user in users))
        await asyncio.sleep(began + SETTLING_SECONDS - time.time())
        cpu_before, settled, tasks = cpu_ms(mesh.pids), time.time(), []
        while time.time() < ends_at:
            tasks.append(await lab.tasks(mesh) - idle)
            await asyncio.sleep(0.7)
        cpu = (cpu_ms(mesh.pids) - cpu_before) / (time.time() - settled) / 10
        logs = await asyncio.gather(*map(all_events, users, runs))
    ended = [log[-1].run_finished.run for log in logs]
    failed, probes = sum(state(run) != "SUCCEEDED" for run in ended), sum(at > settled for at in refused)
    lab.say(f"{seconds} s of {status}: {failed} of {count} runs failed", not failed)
    lab.say(
        f"The provider got {len(refused) - probes} requests in the first {SETTLING_SECONDS} s, and then {probes}",
        probes <= MOST_PROBES_PER_SECOND * (seconds - SETTLING_SECONDS),
    )
    lab.say(
        f"Tasks above idle: {min(tasks)} to {max(tasks)}, {median(tasks):.0f} at the median. CPU: {cpu:.0f}% of a core",
        median(tasks) <= count / 10,
    )
    lab.say(f"A log has {median(log[-1].sequence for log in logs):.0f} events at the median")
    back = sorted(seconds_of(run.end_time) - ends_at for run in ended)
    busiest = max((sum(at <= each < at + 1 for each in served) for at in served), default=0)
    lab.say(
        f"Runs ended {back[0]:.1f} to {back[-1]:.1f} s after the provider was back, and {median(back):.1f} s at the "
        f"median; its busiest second had {busiest} requests",
        back[-1] <= LATEST_RETURN_SECONDS and busiest <= max(count / 2, 2),
    )


async def outage(lab):
    """200 runs whose only model answers 503 for 90 s, and then the same with 429."""
    for status in (503, 429):
        await _outage(lab, status)
