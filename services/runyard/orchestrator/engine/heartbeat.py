"""One lease for a replica, however many runs it holds, and the roll call that frees runs on which nobody works.

Neither decides who may append: the epoch does. So a replica that is wrongly taken for dead costs only repeated work.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

from runyard.kit.errors import Outage
from runyard.kit.node import Node
from runyard.kit.sql import Record
from runyard.orchestrator.engine.leases import Leases

logger = logging.getLogger(__name__)

BEATS_PER_LEASE = 6


class Held(Protocol):
    row: Record

    def notify(self, signals: int | None = None) -> None: ...

    def renewed(self) -> None: ...


class Heartbeat:
    def __init__(self, node: Node, leases: Leases, held: Mapping[str, Held], on_freed: Callable[[], None]) -> None:
        self._node, self._leases, self._held, self._on_freed = node, leases, held, on_freed
        self._beat_at, self._steady_since = -math.inf, math.inf
        self._call_the_roll = asyncio.Event()
        # The claims, as run and epoch, that were ours at the last roll call although no work was under way on them.
        self._strays: set[tuple[str, int]] = set()

    async def start(self) -> None:
        logger.info("taking runs", extra={"replica": self._leases.instance})
        with suppress(Outage):
            await self._beat()
        self._call_the_roll.set()
        self._node.lifecycle.every(self._leases.seconds / BEATS_PER_LEASE, self._beat)
        self._node.lifecycle.every(0, self._roll_call)

    async def _beat(self) -> None:
        # With no peer to hear it, a beat serves only to show held runs that the database takes writes.
        if self._node.alone and not self._held:
            return
        first_lapse = await self._leases.renew()
        moment, seconds = time.monotonic(), self._leases.seconds
        if moment - self._beat_at > seconds / 2:
            self._steady_since = moment
        self._beat_at = moment
        for work in self._held.values():
            work.renewed()
        if first_lapse < seconds / BEATS_PER_LEASE:
            asyncio.get_running_loop().call_later(first_lapse, self._call_the_roll.set)

    @property
    def _can_judge(self) -> bool:
        """After a database outage every lease has lapsed, so living owners first get the time to renew theirs."""
        moment, seconds = time.monotonic(), self._leases.seconds
        return self._node.alone or (moment - self._beat_at < seconds / 2 and moment - self._steady_since > seconds / 3)

    async def _roll_call(self) -> None:
        """Passes on the signals that the bus has lost, and frees the runs of dead replicas and our own strays."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._leases.seconds / 2):
                await self._call_the_roll.wait()
        lapse_foreseen = self._call_the_roll.is_set()
        self._call_the_roll.clear()
        held = {(work.row.id, work.row.epoch): work for work in self._held.values()}
        rows = await self._leases.ours_and_abandoned(alone=self._node.alone)
        ours = {(row.id, row.epoch): row.signals for row in rows if row.owner == self._leases.instance}
        for claim, work in held.items():
            # A run that is no longer ours has no count. It then reads its row, and finds that out.
            work.notify(ours.get(claim))
        # A claim's reply may have been lost, or its work may have broken down. Or the reply is still on its way.
        strays = ours.keys() - held.keys()
        freed, self._strays = sorted(strays & self._strays), strays
        if self._can_judge and (abandoned := [row for row in rows if row.owner != self._leases.instance]):
            logger.info("freeing the runs of silent replicas", extra={"runs": Counter(row.owner for row in abandoned)})
            freed += [(row.id, row.epoch) for row in abandoned]
        if freed:
            await self._leases.free(freed)
            self._on_freed()
        if lapse_foreseen and self._can_judge:
            await self._leases.forget_the_dead()
