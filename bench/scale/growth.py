"""Ten times the stored runs, the steps in a run, and the turns in a conversation."""

import asyncio
import functools
from statistics import median

from bench.cost.load import CONCURRENCY, checked_run, drive, prompt
from bench.cost.rig import SETTLE_SECONDS, cpu_ms
from bench.scale.common import TOOLS_RUN, multiply_rows, waiting_run
from runyard.v1 import admin_pb2, memory_pb2, run_pb2
from runyard.v1 import orchestrator_pb2 as api
from tests.support.runs import decide, finished, state

MOST_GROWTH, ROUNDS = 1.5, 3
SEED_RUNS, PAGE = 50, 20
RUN_LISTS = {
    "a member's runs": lambda user, _: user.orchestrator.ListRuns(api.ListRunsRequest()),
    "all runs": lambda _, root: root.orchestrator.ListRuns(api.ListRunsRequest()),
    "failed runs, of which there are none": lambda _, root: root.orchestrator.ListRuns(
        api.ListRunsRequest(state=run_pb2.RUN_STATE_FAILED)
    ),
    "an agent's runs, of which there are none": lambda _, root: root.orchestrator.ListRuns(
        api.ListRunsRequest(agent="long")
    ),
    "approvals": lambda _, root: root.orchestrator.ListApprovals(api.ListApprovalsRequest()),
    "pending approvals": lambda _, root: root.orchestrator.ListApprovals(api.ListApprovalsRequest(pending_only=True)),
    "audit events": lambda _, root: root.admin.ListAuditEvents(admin_pb2.ListAuditEventsRequest()),
}


async def cpu_of(mesh, work, repeats=1, units=1):
    pids = [*mesh.pids, *mesh.stores]
    before = cpu_ms(pids)
    for _ in range(repeats):
        await work()
    await asyncio.sleep(SETTLE_SECONDS / 2)
    return (cpu_ms(pids) - before) / repeats / units


async def compare(lab, title, measure, small, large, judged=True):
    """Measures the two cases turn about, and compares their medians."""
    rounds = [(await measure(small), await measure(large)) for _ in range(ROUNDS)]
    before, after = map(median, zip(*rounds, strict=True))
    finding = f"{title}: {before:.2f} ms of CPU, then {after:.2f}; {after / before:.2f}x"
    lab.say(finding, after / before <= MOST_GROWTH if judged else None)


async def _fill(mesh, times):
    """`SEED_RUNS` real runs, a fifth of them with an approval, and then copies."""
    for user in mesh.users:
        run, approval = await waiting_run(user)
        await decide(user, approval)
        assert state(await finished(user, run)) == "SUCCEEDED"
    stored = await mesh.server.stubs.orchestrator.ListRuns(api.ListRunsRequest(page_size=SEED_RUNS))
    await mesh.drive(text=TOOLS_RUN, runs=SEED_RUNS - len(stored.runs))
    # This has the runs indexed, or their copies would be while the measuring goes on.
    await mesh.server.stubs.orchestrator.GetRunStats(api.GetRunStatsRequest())
    await multiply_rows(mesh, times)


async def stored(lab):
    """10x the stored runs."""
    times = lab.sized(100)
    lab.say(f"From {times * SEED_RUNS:,} stored runs to {10 * times * SEED_RUNS:,}; a ratio may be {MOST_GROWTH}x")

    def step(mesh):
        return cpu_of(mesh, lambda: mesh.drive(text=TOOLS_RUN, runs=CONCURRENCY), lab.sized(2), CONCURRENCY * 4)

    def calls_of(call, repeats):
        return lambda mesh: cpu_of(mesh, lambda: call(mesh.users[0], mesh.server.stubs), lab.sized(repeats))

    def conversations(user, _):
        return user.memory.ListConversations(memory_pb2.ListConversationsRequest())

    async with lab.mesh() as small, lab.mesh() as large:
        await _fill(small, times)
        await _fill(large, 10 * times)
        await compare(lab, "A step", step, small, large)
        for title, call in (RUN_LISTS | {"conversations": conversations}).items():
            await compare(lab, f"A page of {title}", calls_of(call, 20), small, large)


async def steps(lab):
    """10x the steps in a run."""
    few = lab.sized(10)
    async with lab.mesh() as mesh:

        def step(count):
            stream, text = functools.partial(mesh.stream, agent="long"), prompt(calls=count - 1, chunks=2)
            return cpu_of(mesh, lambda: checked_run(stream, text), 20 * few // count, count)

        await compare(lab, f"A step, in runs of {few} and of {10 * few}", step, few, 10 * few)


async def turns(lab):
    """10x the turns in a conversation."""
    few = lab.sized(50)
    async with lab.mesh() as mesh:
        user = mesh.users[0]

        def talk(name, count):
            stream = functools.partial(mesh.stream, user=user, conversation_id=name)
            return drive(stream, prompt(chunks=20), count, concurrency=1)

        def turn(name):
            return cpu_of(mesh, lambda: talk(name, 1), lab.sized(10))

        def page_of_turns(name):
            request = memory_pb2.GetConversationRequest(id=name, page_size=PAGE)
            return cpu_of(mesh, lambda: user.memory.GetConversation(request), lab.sized(30))

        def page_of_runs(name):
            request = api.ListRunsRequest(conversation_id=name, page_size=PAGE)
            return cpu_of(mesh, lambda: user.orchestrator.ListRuns(request), lab.sized(30))

        await asyncio.gather(talk("short", few), talk("long", 10 * few))
        lab.say(f"From {few} turns to {10 * few}; a ratio may be {MOST_GROWTH}x")
        await compare(lab, "A page of its turns", page_of_turns, "short", "long")
        await compare(lab, "A page of its runs", page_of_runs, "short", "long")
        await compare(lab, "One more turn", turn, "short", "long")
