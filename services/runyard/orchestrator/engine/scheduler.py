"""Claims the runs that `admission` lets in, holds their work, and hands them over when this replica stops."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from runyard.kit.errors import Outage
from runyard.kit.node import Node
from runyard.kit.sql import Record
from runyard.orchestrator.engine.admission import Admission
from runyard.orchestrator.engine.fairness import Sender
from runyard.orchestrator.engine.heartbeat import Heartbeat
from runyard.orchestrator.engine.leases import Leases
from runyard.v1.log_pb2 import RunSpec

SIGNALS_TOPIC = "signals"
HAND_OVER_SECONDS = 3
# Short enough that a timer fires within a second of its time.
SWEEP_SECONDS = 0.8
LEAST_SWEEP_SECONDS = 0.05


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
        self._node, self.one_off, self._draining = node, node.one_off, node.lifecycle.draining
        self._begin = begin
        self.leases = leases
        self.held: dict[str, Work] = {}
        self.admission = Admission(node.settings.limits, self._fill_soon)
        self._will_fill = False
        self._asked_about: set[str] = set()
        self._sweep_now = asyncio.Event()
        node.lifecycle.on_ready.append(self._start)

    async def _start(self) -> None:
        node = self._node
        await Heartbeat(node, self.leases, self.held, self._sweep_now.set).start()
        await node.bus.listen(SIGNALS_TOPIC, lambda run_id: self._notify(run_id.decode()))
        self._sweep_now.set()
        node.lifecycle.every(LEAST_SWEEP_SECONDS, self._sweep)
        if not node.one_off:
            node.lifecycle.every(0, self._hear_of_work)

    @contextmanager
    def reserve(self, sender: Sender) -> Iterator[bool]:
        """Says whether a new run may be claimed as it is stored, and holds its place meanwhile."""
        admitted = not self._draining.is_set() and self.admission.admit_at_once(sender)
        try:
            yield admitted
        finally:
            if admitted:
                self.admission.leave(sender)

    async def offer(self, run_id: str, sender: Sender, *, under_way: bool) -> None:
        """Finds an owner for a run that may be ready: this replica if it has room, else any."""
        if self.one_off:
            self._sweep_now.set()
            return
        self.admission.line_up(sender, under_way=under_way)
        if not self._node.alone and (self._draining.is_set() or not self.admission.next_sender()):
            await self._node.bus.enqueue(run_id)

    def _fill_soon(self) -> None:
        """Not at once: a place that was reserved may be about to be used, and places that come free share a claim."""
        if self.admission.queued and not self._will_fill:
            self._will_fill = True
            asyncio.get_running_loop().call_soon(self._fill)

    def _fill(self) -> None:
        self._will_fill = False
        admitted: Counter[tuple[Sender, bool]] = Counter()
        while not self._draining.is_set() and (sender := self.admission.next_sender()):
            admitted[sender, self.admission.admit(sender)] += 1
        for (sender, under_way), places in admitted.items():
            self._node.lifecycle.spawn(self._claim_for(sender, places, under_way))

    async def _claim_for(self, sender: Sender, places: int, under_way: bool) -> None:
        try:
            await self._work_on_all(self.leases.claim_for(sender, places, under_way=under_way))
        finally:
            self.admission.leave(sender, places)

    async def _work_on_all(self, claim: Awaitable[Sequence[Record]]) -> None:
        with suppress(Outage):  # The sweep will find them.
            for run in await claim:
                self.work_on(run)

    def work_on(self, run: Record, spec: RunSpec | None = None) -> None:
        if self._draining.is_set():
            self._node.lifecycle.spawn(self._release(run))
            return
        if other := self.held.get(run.id):
            # A claim's reply can be so late that the run has been freed and claimed again.
            if other.row.epoch > run.epoch:
                return
            other.task.cancel()
        work = self.held[run.id] = self._begin(run, spec)
        self.admission.enter(Sender.of(run))
        work.task.add_done_callback(lambda _: self._done(work))

    def _done(self, work: Work) -> None:
        run, sender = work.row, Sender.of(work.row)
        self.admission.leave(sender)
        if self.held.get(run.id) is work:
            del self.held[run.id]
        if not work.task.cancelled() and not work.task.exception() and (ready := work.task.result()):
            self._node.lifecycle.spawn(self.offer(ready, sender, under_way=ready == run.id))

    def adopt(self, run_id: str) -> None:
        """A one-off mesh works only on the runs that it is asked about."""
        if self.one_off:
            self._asked_about.add(run_id)
            self._sweep_now.set()

    async def wake(self, run_id: str, sender: Sender, *, cancelled: bool = False) -> None:
        """Passes on a signal that is already in the run's row."""
        self.adopt(run_id)
        if not self._notify(run_id):
            self._node.bus.publish(SIGNALS_TOPIC, run_id.encode())
        if cancelled:
            await self._work_on_all(self.leases.claim(run_id))  # Ending a run needs no room.
        else:
            await self.offer(run_id, sender, under_way=True)

    def _notify(self, run_id: str) -> bool:
        if work := self.held.get(run_id):
            work.notify()
        return work is not None

    async def _hear_of_work(self) -> None:
        """An entry says only that there is work. A replica that has a queue of its own can wait for its next sweep."""
        await self._node.bus.dequeue()
        if not self.admission.queued:
            self._sweep_now.set()

    async def _sweep(self) -> None:
        """Finds what nobody has offered here: other replicas' queued runs, freed ones and expired waits."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self._node.settings.lease_seconds / 3, SWEEP_SECONDS)):
                await self._sweep_now.wait()
        self._sweep_now.clear()
        for run_id in sorted(self._asked_about - self.held.keys()):
            await self._work_on_all(self.leases.claim(run_id))
        if not self.one_off:
            await self.admission.recount(self.leases.count_due)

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
