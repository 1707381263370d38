"""Many runs that wait: for a person, and for a time."""

import asyncio
import json
import time
from statistics import median

from bench.cost.rig import cpu_ms, rss_mib
from bench.scale.common import multiply_rows, waiting_run
from runyard.kit.messages import seconds_of
from runyard.orchestrator.engine.tables import run_log, runs, waits
from tests.support.runs import apply, create, decide, finished, state, until, watch

WEEK_SECONDS = 7 * 86400
TIMERS, MOST_LATE_SECONDS = 40, 1


async def _at_rest(lab, mesh):
    """The percentage of one core that it uses, its RSS, and its tasks less any that come and go."""
    await asyncio.sleep(1)
    pids, seconds = [*mesh.pids, *mesh.stores], lab.sized(12)
    before = cpu_ms(pids)
    await asyncio.sleep(seconds)
    cpu = (cpu_ms(pids) - before) / seconds / 10
    return cpu, rss_mib(mesh.pids), min([await lab.tasks(mesh) for _ in range(5)])


async def _leave_waiting(lab, mesh, one_run):
    """Says what 10,000 such runs cost at rest. Gives what `one_run` gave for the first user's first."""
    each, times = lab.sized(50), 20
    unfinished = "SELECT id FROM runs WHERE ended_at IS NULL"

    async def of_user(user):
        return [await one_run(user) for _ in range(each)]

    cpu_before, rss_before, tasks_before = await _at_rest(lab, mesh)
    made = await asyncio.gather(*map(of_user, mesh.users))
    await multiply_rows(mesh, times, {run_log: f"run_id IN ({unfinished})", waits: "TRUE", runs: "ended_at IS NULL"})
    cpu, rss, tasks = await _at_rest(lab, mesh)
    real = each * len(made)
    lab.say(f"{real * times:,} waiting runs: {real:,} real ones, and copies of their rows")
    lab.say(
        f"Idle CPU: {cpu_before:.2f}% of a core with none, then {cpu:.2f}%; at most 0.5 more", cpu - cpu_before <= 0.5
    )
    lab.say(f"Tasks: {tasks_before} with none, then {tasks}", tasks <= tasks_before)
    lab.say(f"RSS: {rss_before:.0f} MiB with none, then {rss:.0f}; at most 1.1x", rss <= 1.1 * rss_before)
    return made[0][0]


async def waiting(lab):
    """10,000 runs that wait for approval."""
    async with lab.mesh() as mesh:
        run, approval = await _leave_waiting(lab, mesh, waiting_run)
        await decide(mesh.users[0], approval)
        ending = state(await finished(mesh.users[0], run))
    lab.say("One of them, once approved, ran to its end", ending == "SUCCEEDED")


async def _sleep(user, seconds, wanted):
    """Starts a run that sleeps, and gives its first event of the wanted kind."""
    run = await create(user, json.dumps({"seconds": seconds}), agent="sleeper")
    events = await until(stream := watch(user, run), wanted)
    stream.cancel()
    return events[-1]


async def _lateness(user, seconds):
    closed = await _sleep(user, seconds, "wait_closed")
    return time.time() - seconds_of(closed.wait.expire_time)


async def sleeping(lab):
    """10,000 runs that sleep for a week, and among them short timers, timed until a watcher sees them fire."""
    async with lab.mesh() as mesh:
        graph = {"nodes": [{"id": "nap", "tool": "sleep"}]}
        await apply(mesh.server.stubs, name="sleeper", strategy="graph", tools=["sleep"], graph=graph)
        await _leave_waiting(lab, mesh, lambda user: _sleep(user, WEEK_SECONDS, "run_waiting"))
        # The step is out of time with the scheduler's sweep, so the timers fall on every part of it.
        lengths = [3 + 0.37 * number for number in range(lab.sized(TIMERS))]
        late = await asyncio.gather(*(_lateness(mesh.next_user(), seconds) for seconds in lengths))
    lab.say(
        f"{len(late)} timers fired {min(late):.2f} to {max(late):.2f} s after their time, and {median(late):.2f} s at "
        f"the median; at most {MOST_LATE_SECONDS} s",
        0 <= min(late) <= max(late) <= MOST_LATE_SECONDS,
    )
