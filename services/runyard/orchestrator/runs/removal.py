"""Cancelling runs, and deleting them for retention or erasure."""

import time
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, delete, func, select

from runyard.kit import payloads
from runyard.kit.audit import audit
from runyard.kit.identity import Caller, runyard_in
from runyard.kit.ids import first_id
from runyard.kit.retry import pause
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine import leases
from runyard.orchestrator.engine.fairness import Sender
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.engine.tables import run_log, run_messages, runs, waits
from runyard.orchestrator.runs.finding import texts
from runyard.orchestrator.runs.finding.indexer import Indexer, unfile
from runyard.orchestrator.runs.tables import webhook_deliveries
from runyard.orchestrator.steps.tables import doubts, pending_turns
from runyard.v1.tool_pb2 import PruneCallsRequest

BATCH = 200


class Removal:
    def __init__(self, database: Database, peers: Peers, scheduler: Scheduler, indexer: Indexer) -> None:
        self._database, self._peers, self._scheduler, self._indexer = database, peers, scheduler, indexer

    async def cancel(self, caller: Caller, run: Record) -> None:
        def work(connection: Connection) -> None:
            if leases.signal(connection, run.id, cancelled_by=caller.user):
                audit(connection, caller, "run.cancel", run.id)

        if run.cancelled_by is None:
            await self._database.transact(work)
        await self._scheduler.wake(run.id, Sender.of(run), cancelled=True)

    async def _delete(self, tenant: str, ids: Sequence[str], action: str) -> None:
        def work(connection: Connection) -> None:
            unfile(connection, ids)
            for table in (run_log, waits, run_messages, doubts, pending_turns, webhook_deliveries):
                connection.execute(delete(table).where(table.c.run_id.in_(ids)))
            connection.execute(delete(runs).where(runs.c.id.in_(ids)))
            payloads.release(connection, ids)
            audit(connection, runyard_in(tenant), action, ids[0], runs=len(ids))

        await self._indexer.settle(ids)  # They are counted before they go.
        await self._peers.call(runyard_in(tenant), self._peers.tool.PruneCalls, PruneCallsRequest(run_ids=ids))
        await self._database.transact(work)

    async def prune(self, days: float) -> None:
        """Deletes runs that finished before the retention period, and their tool calls."""
        cutoff = time.time() - days * 86400
        old = select(runs.c.id, runs.c.tenant).where(runs.c.id < first_id("run", cutoff), runs.c.ended_at < cutoff)
        old = old.where(runs.c.id.not_in(select(pending_turns.c.run_id))).order_by(runs.c.id).limit(BATCH)
        while rows := await self._database.fetch(old):
            for tenant in {row.tenant for row in rows}:
                await self._delete(tenant, [row.id for row in rows if row.tenant == tenant], "run.prune")

    async def erase_user(self, tenant: str, user: str) -> bool:
        """Their runs, and others' replays and tests of those. False while some are still ending."""
        gone = [await self._erase(tenant, column == user) for column in runs.c["user_id", "copied_from"]]
        if all(gone):
            await texts.scrub(self._database)
        return all(gone)

    async def erase_run(self, tenant: str, run_id: str) -> None:
        attempt = 0
        while not await self._erase(tenant, runs.c.id == run_id):
            await pause(attempt := attempt + 1)

    async def _erase(self, tenant: str, which: ColumnElement[bool]) -> bool:
        theirs = (runs.c.tenant == tenant) & which
        for run in await self._database.fetch(select(runs).where(theirs, runs.c.ended_at.is_(None))):
            await self.cancel(runyard_in(tenant), run)
        finished = select(runs.c.id).where(theirs, runs.c.ended_at.is_not(None)).limit(BATCH)
        while rows := await self._database.fetch(finished):
            await self._delete(tenant, [row.id for row in rows], "run.erase")
        return not (await self._database.fetch(select(func.count()).where(theirs)))[0][0]
