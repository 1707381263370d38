"""One schedule: a few runs on a new cluster, with all that happens to them drawn from one seed."""

import asyncio
import gc
import logging

from bench.simulation.callers import Follower
from bench.simulation.cluster import Cluster
from bench.simulation.kernel import Kernel, make_repeatable
from bench.simulation.network import peers_of
from bench.simulation.outside import AGENTS
from bench.simulation.promises import FINISHES, Judge
from bench.simulation.stores import Storage
from runyard.kit.identity import ROOT
from runyard.v1.agents_pb2 import ApplyRequest

# The order of each run. Two runs of one order share a conversation.
ORDERS = 34 * [[0]] + 4 * [[0, 0]] + [[0, 1], [0, 0, 1]]
MOMENTS_PER_RUN = 32
PATIENCE_SECONDS = 300


class _Errors(logging.Handler):
    def emit(self, record):
        if kernel := Kernel.current:
            kernel.note(f"logs: {record.getMessage()}")
            if record.levelno >= logging.ERROR:
                kernel.unhandled("in the log", record.exc_info[1] if record.exc_info else None)


class Simulation:
    def __init__(self):
        make_repeatable(("runyard.orchestrator", "runyard.tool", "runyard.router", "runyard.memory"))
        logging.basicConfig(handlers=[_Errors()], level=logging.WARNING, force=True)
        self._storage = Storage()
        kernel = Kernel(0)
        kernel.run(self._install(kernel))
        assert not kernel.broken, "\n".join(kernel.trace)
        # So that the collection after each schedule looks only at what that schedule made.
        gc.freeze()

    async def _install(self, kernel):
        self._storage.make_tables()
        _, peers = await self._start(kernel, moments=0)
        await peers.call(ROOT, peers.agents.Apply, ApplyRequest(agents=AGENTS))

    async def _start(self, kernel, moments):
        judge = Judge(kernel, self._storage.connection)
        cluster = judge.outside.cluster = Cluster(kernel, self._storage, judge.outside.extension, judge.logged, moments)
        await asyncio.sleep(0.05)
        return judge, peers_of(cluster, kernel.world)

    def play(self, seed):
        """Gives the kernel, with its trace, its counts and the promises that broke."""
        kernel = Kernel(seed)
        with self._storage.borrowed():
            kernel.run(self._play(kernel))
        return kernel

    async def _play(self, kernel):
        orders = kernel.dice.choice(ORDERS)
        judge, peers = await self._start(kernel, MOMENTS_PER_RUN * len(orders))
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async with asyncio.TaskGroup() as following:
                    for number, order in enumerate(orders):
                        judge.followers.append(follower := Follower(kernel, peers, judge.outside, number, order))
                        following.create_task(follower.follow())
                        await asyncio.sleep(kernel.dice.choice([0, 0.1, 1]) * kernel.dice.random())
                while judge.turns_are_owed:
                    kernel.counts["path: turn stored after its run"] = 1
                    await asyncio.sleep(1)
        except TimeoutError:
            return kernel.check(False, FINISHES, f"not within {PATIENCE_SECONDS} s")
        kernel.note("all runs have finished")
        return judge.at_the_end()
