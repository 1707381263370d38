"""Replicas of each service on real PostgreSQL and Redis, and the faults that befall them."""

import asyncio
import itertools
import os
import re
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress

import asyncpg

from bench.chaos.takeovers import Silence
from tests.support import servers
from tests.support.next_release import NEXT, NextRelease
from tests.support.processes import Server
from tests.support.proxy import Proxy

REPLICATED = ("orchestrator", "router", "tool", "memory")
# Longer than a run's lease, so that a frozen owner wakes up replaced. The second outlasts a tool call's lease too.
FREEZE_SECONDS = (4.5, 8)
OUTAGE_SECONDS = (1, 3, 15)
FAULTS = {
    "SIGKILL": 4,
    "SIGSTOP": 3,
    "SIGTERM": 2,
    "cut connections": 3,
    "PostgreSQL restart": 1,
    "Redis restart": 1,
    "provider outage": 1,
}


class Cluster:
    def __init__(self, random, world):
        self._random, self._world = random, world
        self._hurt = defaultdict(asyncio.Lock)
        self.faults = Counter()
        self.silences, self.database_outages = [], []
        self.rollouts = 0

    async def start(self, stack, folder, settings, env, pgbouncer=False):
        self._folder, self._env = folder, env
        self._postgres = stack.enter_context(servers.Postgres(durable=True))
        self._redis = stack.enter_context(servers.Redis())
        self._proxies = []

        async def relayed(port):
            self._proxies.append(await stack.enter_async_context(Proxy(port)))
            return self._proxies[-1].address

        port = self._postgres.port
        if pgbouncer:
            # By default it refuses everyone for 15 s after PostgreSQL restarts, which no takeover can outrun.
            port = stack.enter_context(servers.PgBouncer(port, "server_login_retry = 1")).port
        self._database = self._postgres.new_database()
        database = self._database.replace(f"127.0.0.1:{self._postgres.port}", await relayed(port))
        peers = {}
        shared = {"database_url": database, "redis_url": f"redis://{await relayed(self._redis.port)}", "peers": peers}
        shared["auth"] = {"admin_key": "chaos-root-key", "mesh_secret": "chaos-mesh-secret"}
        self.replicas = {
            name: [Server(folder, name, env=env, **shared, **settings) for _ in range(2)] for name in REPLICATED
        }
        for name, replicas in self.replicas.items():
            peers[name] = [await relayed(int(replica.address.rpartition(":")[2])) for replica in replicas]
        everyone = [replica for replicas in self.replicas.values() for replica in replicas]
        for replica in everyone:
            stack.push_async_callback(replica.close)
            replica.spawn()
        await asyncio.gather(*(replica.healthy() for replica in everyone))

    async def strike(self):
        """One fault, and the recovery from it. Faults overlap, but one replica of each service is spared."""
        random = self._random
        [fault] = random.choices(list(FAULTS), list(FAULTS.values()))
        [service] = random.choices(REPLICATED, (4, 2, 3, 1))
        replica, proxies = random.choice(self.replicas[service]), random.sample(self._proxies, 4)
        frozen_for = FREEZE_SECONDS[service != "orchestrator" and random.random() < 0.5]
        outage_status, outage_for = random.choice((429, 503)), random.choice(OUTAGE_SECONDS)
        async with self._hurting(service if fault.startswith("SIG") else fault):
            self.faults[fault] += 1
            match fault:
                case "SIGKILL":
                    replica.kill()
                    await self._note_silence(replica)
                    await self._revive(replica)
                case "SIGTERM":
                    await self._replace(replica)
                case "SIGSTOP":
                    replica.freeze()
                    await asyncio.gather(self._note_silence(replica), asyncio.sleep(frozen_for))
                    replica.thaw()
                case "cut connections":
                    for proxy in proxies:
                        proxy.cut()
                case "PostgreSQL restart":
                    began = time.time()
                    await asyncio.to_thread(self._postgres.stop, "immediate")
                    await asyncio.to_thread(self._postgres.start)
                    self.database_outages.append((began, time.time()))
                case "Redis restart":
                    self._redis.stop()
                    await asyncio.sleep(1)
                    await asyncio.to_thread(self._redis.start)
                case "provider outage":
                    self._world.provider_status = outage_status
                    await asyncio.sleep(outage_for)
                    self._world.provider_status = 200

    async def roll(self, *, forward):
        """Replaces every replica in turn with the next release, whose first replica migrates, or with this one."""
        env = dict(self._env)
        if forward:
            release = await asyncio.to_thread(NextRelease, self._folder / "next")
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (release.env["PYTHONPATH"], env.get("PYTHONPATH"))))
        for position, service in itertools.product(range(2), REPLICATED):
            async with self._hurting(service):
                self.replicas[service][position].env = env
                await self._replace(self.replicas[service][position])
        assert await self._query("SELECT version_num FROM alembic_version") == {NEXT}
        self.rollouts += 1

    @asynccontextmanager
    async def _hurting(self, target):
        async with self._hurt[target]:
            yield
            await asyncio.sleep(0.5)

    async def _note_silence(self, replica):
        if "orchestrator" in replica.services:
            at, name = time.time(), re.findall(r'"replica": ?"(\w+)"', replica.log)[-1]
            self.silences.append(Silence(at, await self._query("SELECT id FROM runs WHERE owner = $1", name)))

    async def _query(self, query, *arguments):
        while True:
            with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
                connection = await asyncpg.connect(self._database)
                rows = await connection.fetch(query, *arguments)
                connection.terminate()
                return {row[0] for row in rows}
            await asyncio.sleep(0.05)

    async def _replace(self, replica):
        assert await replica.terminate() == 0, replica.log
        await self._revive(replica)

    @staticmethod
    async def _revive(replica):
        """As Kubernetes would: a process that starts while the database is down exits, and is started again."""
        for _ in range(5):
            try:
                return await replica.start()
            except AssertionError:
                await asyncio.sleep(1)
        return await replica.start()
