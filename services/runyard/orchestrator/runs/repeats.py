"""Tells whether a request that would be refused was accepted before."""

import asyncio

from sqlalchemy import bindparam, select

from runyard.kit.node import log_if_a_bug
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.tables import runs

GATHER_SECONDS = 0.02

_BY_REQUESTS = select(runs).where(runs.c.request_key.in_(bindparam("keys", expanding=True)))


class Repeats:
    """Requests that come together share one read. Under overload, one for each would nearly double a refusal's cost."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._keys: list[str] = []
        self._read: asyncio.Task[dict[str, Record]]

    async def run_of(self, request_key: str) -> Record | None:
        if not self._keys:
            self._read = asyncio.create_task(self._read_together())
            self._read.add_done_callback(log_if_a_bug)
        self._keys.append(request_key)
        return (await asyncio.shield(self._read)).get(request_key)

    async def _read_together(self) -> dict[str, Record]:
        await asyncio.sleep(GATHER_SECONDS)
        keys, self._keys = self._keys, []
        return {row.request_key: row for row in await self._database.fetch(_BY_REQUESTS, {"keys": keys})}
