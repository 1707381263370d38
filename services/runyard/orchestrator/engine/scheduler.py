"""Decides which runs this replica works on, and hands them over when it stops."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from runyard.kit.errors import Outage
from runyard.kit.node import Node
from runyard.kit.sql import Record
from runyard.orchestrator.engine.heartbeat import Heartbeat
from runyard.orchestrator.engine.leases import Leases
from runyard.orchestrator.engine.pace import Pace
from runyard.v1.log_pb2 import RunSpec

SIGNALS_TOPIC = "signals"
# With a backlog, a sweep waits this long for more room to come free.
BACKLOG_PAUSE_SECONDS = 0.05
HAND_OVER_SECONDS = 3
# Short enough that a timer fires within a second of its time.
SWEEP_SECONDS = 0.8


class Work(Protocol):
    """One claim on one run."""

    row: Record
    task: asyncio.Task[str | None]
    """Gives the id of a run that its end made ready."""

    def notify(self, signals: int | None = None) -> None: ...

    def renewed(self) -> None: ...

    def leave(self) -> None: ...


class Scheduler:
    def __init__(self, node: Node, leases: Leases, begin: Callable[[Record, RunSpec | None], Work]) -> None:
        self._node, self.one_off = node, node.one_off
        self._begin = begin
        self._limits = node.settings.limits
        self.leases = leases
        self.held: dict[str, Work] = {}
        self._load: Counter[str] = Counter()
        self._pace = Pace(self.held.__len__, self._use_room)
        self._asked_about: set[str] = set()
        # The tenants that may have ready runs with no owner.
        self._backlog: set[str] = set()
        self._newly_queued: set[str] = set()
        self._rescued_at = time.monotonic()
        self._sweep_now = asyncio.Event()
        node.lifecycle.on_ready.append(self._start)

    async def _start(self) -> None:
        node = self._node
        await Heartbeat(node, self.leases, self.held, self._sweep_now.set).start()
        await node.bus.listen(SIGNALS_TOPIC, lambda run_id: self._notify(run_id.decode()))
        self._sweep_now.set()
        node.lifecycle.every(BACKLOG_PAUSE_SECONDS, self._sweep)
        if not node.one_off:
            node.lifecycle.every(0, self._take_from_queue)

    def _room(self, *, urgent: bool = False) -> int:
        most = self._limits.active_runs
        return (most if urgent else min(most, self._pace.affordable)) - self._load.total()

    def _under_cap(self, tenant: str) -> int:
        """How many more runs the tenant may hold."""
        return self._limits.active_runs_per_tenant - self._load[tenant]

    @contextmanager
    def reserve(self, tenant: str, share: int | None = None) -> Iterator[int]:
        """Holds room while a claim is on its way, and gives how much: for one run, or for a sweep's `share`."""
        newcomer = share is None
        if share is None:
            # Room that a queued run could use is for the sweep to give out, or newcomers would jump the queue.
            queue_first = any(each == tenant or self._under_cap(each) > 0 for each in self._backlog)
            share = 0 if queue_first else min(1, self._room())
        reserved = min(share, self._under_cap(tenant))
        # Others' long runs must not shut a tenant out.
        least = 0 if self._load[tenant] or (newcomer and tenant in self._backlog) else 1
        reserved = 0 if self._node.lifecycle.draining.is_set() else max(reserved, least)
        self._load[tenant] += reserved
        try:
            yield reserved
        finally:
            self._unload(tenant, reserved)

    def _unload(self, tenant: str, count: int) -> None:
        self._load[tenant] -= count
        if not self._load[tenant]:
            del self._load[tenant]

    def work_on(self, run: Record, spec: RunSpec | None = None) -> None:
        if self._node.lifecycle.draining.is_set():
            self._node.lifecycle.spawn(self._release(run))
            return
        if stale := self.held.get(run.id):
            stale.task.cancel()
        work = self.held[run.id] = self._begin(run, spec)
        self._load[run.tenant] += 1
        self._pace.watch()
        work.task.add_done_callback(lambda _: self._done(work))

    def _done(self, work: Work) -> None:
        self._unload(work.row.tenant, 1)
        if self.held.get(work.row.id) is work:
            del self.held[work.row.id]
        if self._backlog:
            self._sweep_now.set()
        if not work.task.cancelled() and not work.task.exception() and (ready := work.task.result()):
            self._node.lifecycle.spawn(self.offer(ready, work.row.tenant))

    def _use_room(self) -> None:
        if self._room() > 0 and any(self._under_cap(tenant) > 0 for tenant in self._backlog):
            self._sweep_now.set()

    def adopt(self, run_id: str) -> None:
        """A one-off mesh works only on the runs that it is asked about."""
        if self._node.one_off:
            self._asked_about.add(run_id)
            self._sweep_now.set()

    async def offer(self, run_id: str, tenant: str) -> None:
        """Finds an owner for a run that may be ready: this replica if it has room, else any."""
        if self._node.one_off and run_id not in self._asked_about:
            return
        with self.reserve(tenant) as room:
            if room:
                await self._claim(run_id)
                return
        self._backlog.add(tenant)
        self._newly_queued.add(tenant)
        self._sweep_now.set()
        await self._node.bus.enqueue(run_id)

    async def _claim(self, run_id: str) -> None:
        with suppress(Outage):  # The sweep will find it.
            for run in await self.leases.claim(run_id):
                self.work_on(run)

    async def wake(self, run_id: str, tenant: str, *, cancelled: bool = False) -> None:
        """Passes on a signal that is already in the run's row."""
        self.adopt(run_id)
        if not self._notify(run_id):
            self._node.bus.publish(SIGNALS_TOPIC, run_id.encode())
        # Ending a run needs no room.
        await (self._claim(run_id) if cancelled else self.offer(run_id, tenant))

    def _notify(self, run_id: str) -> bool:
        if work := self.held.get(run_id):
            work.notify()
        return work is not None

    async def _take_from_queue(self) -> None:
        """An entry says only that there is work. The sweep picks the run, so tenants' caps and fairness hold."""
        await self._node.bus.dequeue()
        self._sweep_now.set()

    async def _sweep(self) -> None:
        """Claims what is due: ready runs, freed ones and expired waits."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self._node.settings.lease_seconds / 3, SWEEP_SECONDS)):
                await self._sweep_now.wait()
        self._sweep_now.clear()
        lease = self._node.settings.lease_seconds
        for run_id in self._asked_about - self.held.keys():
            await self._claim(run_id)
        if not self._node.one_off:
            if self._backlog and time.monotonic() - self._rescued_at > lease / 6:
                # A run that is under way, such as one that has lost its owner, must not wait behind new ones.
                await self._claim_fairly(resumed=True)
                self._rescued_at = time.monotonic()
            self._newly_queued.clear()
            self._backlog = await self._claim_fairly(resumed=False) | self._newly_queued

    async def _claim_fairly(self, *, resumed: bool) -> set[str]:
        """Shares the room out, least served tenant first. Gives the tenants that may have ready runs left over."""
        tenants = sorted(await self.leases.tenants_with_work(), key=self._load.__getitem__)
        left_over = set()
        for position, tenant in enumerate(tenants):
            with self.reserve(tenant, -(-self._room(urgent=resumed) // (len(tenants) - position))) as most:
                claimed = await self.leases.claim_for(tenant, most, resumed=resumed) if most else ()
            for run in claimed:
                self.work_on(run)
            if len(claimed) == most:
                left_over.add(tenant)
                if claimed and self._room() > 0:
                    self._sweep_now.set()
        return left_over

    async def hand_over(self) -> None:
        """Lets model calls in flight end if they do so soon, then frees every run for another replica."""
        grace = min(HAND_OVER_SECONDS, self._node.settings.drain_seconds)

        async def give_up(work: Work) -> None:
            work.notify()
            await asyncio.wait([work.task], timeout=grace)
            work.leave()
            await asyncio.wait([work.task], timeout=1)
            work.task.cancel()
            await asyncio.wait([work.task])
            await self._release(work.row)

        await asyncio.gather(*map(give_up, list(self.held.values())))

    async def _release(self, run: Record) -> None:
        with suppress(Outage, TimeoutError):  # Then the lease ends by itself.
            async with asyncio.timeout(self._node.settings.lease_seconds):
                await self.leases.hand_over(run)
            await self._node.bus.enqueue(run.id)
