"""`make chaos`: runs with writes on a cluster under faults. Exits 1 if any promise is broken."""

import argparse
import asyncio
import itertools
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

from bench.chaos.cluster import Cluster
from bench.chaos.workload import AGENTS, TAKEOVER_SECONDS, Follower, World
from tests.support.endpoint import ToolEndpoint
from tests.support.provider import ScriptedProvider
from tests.support.runs import apply

SECONDS_BETWEEN_FAULTS = 2.2
PATIENCE_SECONDS = 90


async def after(seconds, action):
    await asyncio.sleep(seconds)
    await action()


async def play(options, folder):
    world, cluster = World(), Cluster(random.Random(options.seed))
    env = (
        {"PYTHONPATH": str(Path(__file__).parent / "sabotage"), "SABOTAGE": options.sabotage}
        if options.sabotage
        else {}
    )
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(ScriptedProvider(world.model))
        endpoint = await stack.enter_async_context(ToolEndpoint(world.endpoint))
        tools = {"http": [endpoint.tool("pay", approval="none"), endpoint.tool("refund")]}
        await cluster.start(stack, folder, provider.settings | {"tools": tools}, env, options.pgbouncer)
        orchestrators = cluster.replicas["orchestrator"]
        for agent in AGENTS:
            await apply(orchestrators[0].stubs, **agent)

        # Runs keep arriving until the last fault has struck, however long recoveries take.
        followers = [Follower(number, orchestrators, world) for number in range(options.runs)]
        following, strikes = [], []
        for fault in range(options.faults):
            batch = followers[fault * options.runs // options.faults : (fault + 1) * options.runs // options.faults]
            for position, follower in enumerate(batch):
                following.append(
                    asyncio.create_task(after(position / len(batch) * SECONDS_BETWEEN_FAULTS, follower.follow))
                )
            await asyncio.sleep(SECONDS_BETWEEN_FAULTS * 0.6)
            strikes.append(asyncio.create_task(cluster.strike()))
            await asyncio.sleep(SECONDS_BETWEEN_FAULTS * 0.4)
            while cluster.faults.total() < fault - 1:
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
    timed = (follower.takeover_seconds(cluster.silences, cluster.recoveries) for follower in followers)
    takeovers = sorted(itertools.chain(*timed))
    broken = {
        "lost runs": sum(follower.lost for follower in followers),
        "writes repeated unasked, missing or altered": sum(follower.bad_writes for follower in followers),
        "streams with a gap, a repeat or a rewrite": sum(follower.broken_stream for follower in followers),
        f"takeovers slower than {TAKEOVER_SECONDS} s": sum(seconds > TAKEOVER_SECONDS for seconds in takeovers),
    }
    print(f"{len(followers)} runs, {cluster.faults.total()} faults: {dict(cluster.faults)}")
    for name, count in broken.items():
        print(f"{name}: {count}")
    if takeovers:
        p50, p99 = (takeovers[int(len(takeovers) * share)] for share in (0.5, 0.99))
        print(f"takeovers: {len(takeovers)}, p50 {p50:.1f} s, p99 {p99:.1f} s, slowest {takeovers[-1]:.1f} s")
    print(f"runs that needed a person for an unknown outcome: {sum(follower.needed_person for follower in followers)}")
    for follower in followers:
        if follower.lost and follower.events:
            print(f"run {follower.number} last said: {follower.events[-1]}")
    return not any(broken.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=100)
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
