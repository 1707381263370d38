"""Removes a user from every service. The intent is a row, and every step can be repeated, so a crash only delays it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from sqlalchemy import Connection, func, select, text

from runyard.kit.audit import audit
from runyard.kit.auth import CACHE_SECONDS
from runyard.kit.errors import RunyardError
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.node import Lifecycle
from runyard.kit.retry import pause
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record
from runyard.kit.tables import api_keys
from runyard.orchestrator.admin.tables import erasures
from runyard.orchestrator.runs.finding.statistics import erase_statistics
from runyard.orchestrator.triggers.definitions import erase_user_triggers
from runyard.v1.access_pb2 import ROLE_ADMIN
from runyard.v1.memory_pb2 import EraseMemoryRequest
from runyard.v1.retrieval_pb2 import EraseDocumentsRequest
from runyard.v1.router_pb2 import EraseUsageRequest
from runyard.v1.tool_pb2 import EraseToolDataRequest

log = logging.getLogger(__name__)

# Takes a tenant and a user. False while some of their runs are still ending.
EraseRuns: TypeAlias = Callable[[str, str], Awaitable[bool]]

WAIT_SECONDS = 15
RESUME_SECONDS = 5


class Eraser:
    def __init__(self, database: Database, peers: Peers, lifecycle: Lifecycle, erase_runs: EraseRuns) -> None:
        self._database, self._peers, self._lifecycle = database, peers, lifecycle
        self._erase_runs = erase_runs
        self._attempts: dict[str, asyncio.Task[bool]] = {}

    async def erase(self, caller: Caller, user: str) -> bool:
        """False if it goes on in the background."""

        def accept(connection: Connection) -> Record:
            now = time.time()
            revoked = connection.scalars(
                api_keys.update()
                .where(api_keys.c.tenant == caller.tenant, api_keys.c.user_id == user)
                .values(name="", revoked_at=func.coalesce(api_keys.c.revoked_at, now))
                .returning(api_keys.c.revoked_at)
            ).all()
            audit(connection, caller, "user.erase", user)
            # A revoked key works for a few more seconds, and what it writes in them must go too.
            start_at = max(revoked, default=0) + CACHE_SECONDS
            row = {"id": new_id("era"), "tenant": caller.tenant, "user_id": user, "actor": caller.actor}
            return connection.execute(erasures.insert().values(**row, start_at=start_at).returning(erasures)).one()

        attempt = self._attempt(await self._database.transact(accept))
        await asyncio.wait([attempt], timeout=WAIT_SECONDS)
        return attempt.done() and not attempt.cancelled() and attempt.result()

    async def resume(self) -> None:
        for erasure in await self._database.fetch(select(erasures)):
            self._attempt(erasure)

    def _attempt(self, erasure: Record) -> asyncio.Task[bool]:
        if erasure.id not in self._attempts:
            attempt = self._attempts[erasure.id] = self._lifecycle.spawn(self._try(erasure))
            attempt.add_done_callback(lambda _: self._attempts.pop(erasure.id))
        return self._attempts[erasure.id]

    async def _try(self, erasure: Record) -> bool:
        await asyncio.sleep(erasure.start_at - time.time())
        try:
            await self._finish(erasure)
        except RunyardError as error:
            log.warning("an erasure is delayed: %s", error.message, extra={"erasure": erasure.id})
            return False
        return True

    async def _finish(self, erasure: Record) -> None:
        user, peers, this = erasure.user_id, self._peers, erasures.c.id == erasure.id
        admin = Caller(erasure.tenant, erasure.actor, ROLE_ADMIN, erasure.actor)

        async def unfinished() -> bool:
            """Once another replica has finished it, the user may have come back, and their new data must stay."""
            return bool(await self._database.fetch(select(erasures.c.id).where(this)))

        if await unfinished():
            await erase_user_triggers(self._database, erasure.tenant, user)
        attempt = 0
        while await unfinished() and not await self._erase_runs(erasure.tenant, user):
            await pause(attempt := attempt + 1)
        if await unfinished():
            await self._database.transact(partial(erase_statistics, tenant=erasure.tenant, user=user))
        # Each service comes before those that it writes to.
        steps: list[tuple[Any, Any]] = [
            (peers.tool.EraseToolData, EraseToolDataRequest(user=user)),
            (peers.memory.EraseMemory, EraseMemoryRequest(user=user)),
            (peers.retrieval.EraseDocuments, EraseDocumentsRequest(user=user)),
            (peers.router.EraseUsage, EraseUsageRequest(user=user)),
        ]
        for method, request in steps:
            if await unfinished():
                await peers.call(admin, method, request)
        if not self._database.postgres:
            # SQLite overwrites deleted rows, but its write-ahead log still holds their old pages.
            await self._database.fetch(text("PRAGMA wal_checkpoint(TRUNCATE)"))

        def close(connection: Connection) -> None:
            if connection.execute(erasures.delete().where(this)).rowcount:
                audit(connection, admin, "user.erased", user)

        await self._database.transact(close)
