"""Replicas of each service on real PostgreSQL and Redis, and the faults that befall them."""

import asyncio
import time
from collections import Counter

from tests.support import servers
from tests.support.processes import Server
from tests.support.proxy import Proxy

REPLICATED = ("orchestrator", "router", "tool", "memory")
# Longer than a lease, so that a frozen owner wakes up to find that it has been replaced.
FREEZE_SECONDS = 9
FAULTS = {"SIGKILL": 4, "SIGSTOP": 3, "SIGTERM": 2, "cut connections": 3, "PostgreSQL restart": 1, "Redis restart": 1}


class Cluster:
    def __init__(self, random):
        self._random = random
        self._hurt = set()
        self.faults = Counter()
        # When an orchestrator was killed or frozen, and when PostgreSQL came back.
        self.silences, self.recoveries = [], []

    async def start(self, stack, folder, settings, env, pgbouncer=False):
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
        database = self._postgres.new_database().replace(f"127.0.0.1:{self._postgres.port}", await relayed(port))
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
        target = service if fault.startswith("SIG") else fault
        while target in self._hurt:
            await asyncio.sleep(0.1)
        self._hurt.add(target)
        self.faults[fault] += 1
        if service == "orchestrator" and fault in ("SIGKILL", "SIGSTOP"):
            self.silences.append(time.time())
        match fault:
            case "SIGKILL":
                replica.kill()
                await self._revive(replica)
            case "SIGTERM":
                assert await replica.terminate() == 0, replica.log
                await self._revive(replica)
            case "SIGSTOP":
                replica.freeze()
                await asyncio.sleep(FREEZE_SECONDS)
                replica.thaw()
            case "cut connections":
                for proxy in proxies:
                    proxy.cut()
            case "PostgreSQL restart":
                await asyncio.to_thread(self._postgres.stop, "immediate")
                await asyncio.to_thread(self._postgres.start)
                self.recoveries.append(time.time())
            case "Redis restart":
                self._redis.stop()
                await asyncio.sleep(1)
                await asyncio.to_thread(self._redis.start)
        await asyncio.sleep(1)
        self._hurt.remove(target)

    @staticmethod
    async def _revive(replica):
        """As Kubernetes would: a process that starts while the database is down exits, and is started again."""
        for _ in range(5):
            try:
                return await replica.start()
            except AssertionError:
                await asyncio.sleep(1)
        return await replica.start()
