"""`make chaos`: runs with writes on a cluster under faults. Exits 1 if any promise is broken."""

import argparse
import asyncio
import logging
import os
import random
import shutil
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from bench.chaos import takeovers
from bench.chaos.cluster import Cluster
from bench.chaos.workload import AGENTS, WINDOW_TOKENS, Follower, World
from tests.support.endpoint import ToolEndpoint
from tests.support.provider import ScriptedProvider
from tests.support.runs import apply, kind, of_kind

SECONDS_BETWEEN_FAULTS = 1.3
PATIENCE_SECONDS = 120
MOST_FAULTS_WAITING = 4
# A check with fewer faults has no time for an upgrade and a rollback.
ROLLOUT_FAULTS = 60


async def after(seconds, action):
    await asyncio.sleep(seconds)
    await action()


async def play(options, folder):
    world = World()
    cluster = Cluster(random.Random(options.seed), world)
    env = (
        {"PYTHONPATH": str(Path(__file__).parent / "sabotage"), "SABOTAGE": options.sabotage}
        if options.sabotage
        else {}
    )
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(ScriptedProvider(world.model))
        endpoint = await stack.enter_async_context(ToolEndpoint(world.endpoint))
        tools = [endpoint.tool("pay", approval="none"), endpoint.tool("refund"), endpoint.tool("read", effect="read")]
        settings = {"tools": {"http": tools}, "model_limits": {"mock/model": {"context_window": WINDOW_TOKENS}}}
        await cluster.start(stack, folder, provider.settings | settings, env, options.pgbouncer)
        orchestrators = cluster.replicas["orchestrator"]
        for agent in AGENTS:
            await apply(orchestrators[0].stubs, **agent)

        # Runs keep arriving until the last fault has struck, however long recoveries take.
        followers = [Follower(number, orchestrators, world) for number in range(options.runs)]
        following, strikes = [], []
        rollouts = (
            {options.faults // 3: True, options.faults * 2 // 3: False} if options.faults >= ROLLOUT_FAULTS else {}
        )
        for fault in range(options.faults):
            batch = followers[fault * options.runs // options.faults : (fault + 1) * options.runs // options.faults]
            for position, follower in enumerate(batch):
                following.append(
                    asyncio.create_task(after(position / len(batch) * SECONDS_BETWEEN_FAULTS, follower.follow))
                )
            if fault in rollouts:
                strikes.append(asyncio.create_task(cluster.roll(forward=rollouts[fault])))
            await asyncio.sleep(SECONDS_BETWEEN_FAULTS * 0.6)
            strikes.append(asyncio.create_task(cluster.strike()))
            await asyncio.sleep(SECONDS_BETWEEN_FAULTS * 0.4)
            while cluster.faults.total() < fault - MOST_FAULTS_WAITING:
                for strike in filter(asyncio.Task.done, strikes):
                    strike.result()  # A replica that fails to stop or start must end the check, not hang it.
                await asyncio.sleep(0.1)
        await asyncio.gather(*strikes)
        done, stuck = await asyncio.wait(following, timeout=PATIENCE_SECONDS)
        for task in stuck:
            task.cancel()
        for task in done:
            task.result()
        for follower in followers:
            await follower.read_again()
    return followers, cluster


def report(followers, cluster):
    print(f"{len(followers)} runs, {cluster.faults.total()} faults: {dict(cluster.faults)}")
    print(f"rolling upgrades and rollbacks: {cluster.rollouts}")
    broken = {
        "lost runs": sum(follower.lost for follower in followers),
        "writes repeated unasked, missing or altered": sum(follower.bad_writes for follower in followers),
        "streams with a gap, a repeat or a rewrite": sum(follower.broken_stream for follower in followers),
        f"takeovers slower than {takeovers.PROMISED_SECONDS} s": takeovers.report(followers, cluster),
    }
    for name, count in broken.items():
        print(f"{name}: {count}")
    for event in ("context_compacted", "run_steered", "run_waiting"):
        print(f"runs with {event}: {sum(bool(of_kind(follower.events, event)) for follower in followers)}")
    print(f"runs that needed a person for an unknown outcome: {sum(follower.needed_person for follower in followers)}")
    for follower in followers:
        if follower.lost and follower.events:
            last = follower.events[-1]
            print(f"{last.run_id} (order {follower.number}) stopped at {kind(last)}: {last.run_finished.run.error}")
    return not any(broken.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pgbouncer", action="store_true", help="reach PostgreSQL through a pooler")
    parser.add_argument("--sabotage", choices=["fence", "ledger"], help="break a safeguard, to see this check fail")
    # It warns of every write to a connection that a fault has cut.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    folder = Path(tempfile.mkdtemp(prefix="runyard-chaos-"))
    if not report(*asyncio.run(play(parser.parse_args(), folder))):
        sys.exit(f"A promise was broken. The replicas' logs are in {folder}")
    shutil.rmtree(folder)


main()
