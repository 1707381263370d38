"""Files runs under their terms and text, and counts them. A run itself does none of this.

`runs.indexed` says how far a run has been filed, and moves in the transaction that files it. The indexer comes by
every few seconds, and whoever is about to read has it catch up first.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import ColumnElement, Connection, bindparam, select, update

from runyard.kit.errors import NotFound, Outage
from runyard.kit.ids import first_id
from runyard.kit.retry import pause
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.log import read_spec
from runyard.orchestrator.engine.tables import BRIEF_LENGTH, UNINDEXED, runs
from runyard.orchestrator.runs.finding import statistics, texts
from runyard.orchestrator.runs.finding.terms import refile, terms_of
from runyard.v1.run_pb2 import Run

NOT_YET, AS_BEGUN, AS_ENDED = 0, 1, 2
SWEEP_SECONDS = 5
BATCH, BATCH_CHARACTERS = 250, 200_000
# A reader goes on without the rest after this long.
PATIENCE_SECONDS = 2

_COLUMNS = runs.c["id", "tenant", "user_id", "copied_from", "state", "ended_at", "brief", "indexed"]
_BEHIND = select(*_COLUMNS).where(UNINDEXED).order_by(runs.c.id.desc()).limit(BATCH)
_NAMED = runs.c.id.in_(bindparam("ids", expanding=True))
# Waiting for a row would let one frozen replica hold up every run that this has locked.
_LOCK = select(runs.c.id, runs.c.indexed).where(_NAMED).with_for_update(skip_locked=True, key_share=True)
_MARK = update(runs).where(_NAMED).values(indexed=bindparam("stage"))


class Indexer:
    def __init__(self, database: Database) -> None:
        self._database, self._working = database, asyncio.Lock()

    async def sweep(self) -> None:
        """Leaves young runs that have not ended, since most will have by the next time, and are then filed once."""
        await self._drain(runs.c.ended_at.is_not(None) | (runs.c.id < first_id("run", time.time() - SWEEP_SECONDS)))

    async def catch_up(self, tenant: str) -> bool:
        """False if some of the tenant's runs are left. What is filed can be read even while nothing can be written."""
        with suppress(TimeoutError, Outage):
            async with asyncio.timeout(PATIENCE_SECONDS):
                # As an expression, or SQLite would prefer an index of the tenant's whole history.
                await self._drain(runs.c.tenant + "" == tenant)
                return True
        return False

    async def settle(self, run_ids: Sequence[str]) -> None:
        """Before runs that have ended are changed or deleted."""
        await self._drain(runs.c.id.in_(run_ids))

    async def _drain(self, which: ColumnElement[bool]) -> None:
        query, tries = _BEHIND.where(which), 0
        while True:
            async with self._working:
                rows = await self._database.fetch(query)
                filed = await self._file(rows) if rows else 0
            if filed == len(rows) < BATCH:
                return
            # Runs that begin meanwhile are left for the next time.
            query = _BEHIND.where(which, runs.c.id <= rows[0].id)
            if not filed:
                await pause(tries := tries + 1)

    async def _file(self, rows: Sequence[Record]) -> int:
        """Gives how many it filed. It leaves those that another transaction holds, or that make the batch too large."""
        batch, text_rows, characters = [], {}, 0
        for row in rows:
            batch.append((row, run := Run.FromString(row.brief)))
            if row.indexed == NOT_YET:
                text_rows[row.id] = texts.row_for(self._database, row.id, await self._input_of(row, run))
                if (characters := characters + len(text_rows[row.id]["text"])) > BATCH_CHARACTERS:
                    break

        def work(connection: Connection) -> int:
            stages = {
                each.id: each.indexed for each in connection.execute(_LOCK, {"ids": [row.id for row, _ in batch]})
            }
            ours = [(row, run) for row, run in batch if stages.get(row.id) == row.indexed]
            for stage in (AS_BEGUN, AS_ENDED):
                if ids := [row.id for row, _ in ours if _stage_due(row) == stage]:
                    connection.execute(_MARK, {"ids": ids, "stage": stage})
            changes = ((row.id, _filed(row, run, row.indexed), _filed(row, run, _stage_due(row))) for row, run in ours)
            refile(connection, changes)
            texts.add(connection, [text_rows[row.id] for row, _ in ours if row.id in text_rows])
            statistics.count(connection, ((row, run, 1) for row, run in ours if row.ended_at is not None))
            return len(ours)

        return await self._database.transact(work)

    async def _input_of(self, row: Record, run: Run) -> str:
        if len(run.input) >= BRIEF_LENGTH:
            with suppress(NotFound):  # Another replica has filed and deleted it.
                return (await read_spec(self._database, row)).request.input
        return run.input


def _stage_due(row: Record) -> int:
    return AS_BEGUN if row.ended_at is None else AS_ENDED


def _filed(row: Record, run: Run, stage: int) -> set[int]:
    return terms_of(row, run, ended=stage == AS_ENDED) if stage else set()


def unfile(connection: Connection, run_ids: Sequence[str]) -> None:
    """In the transaction that deletes the runs. Their totals stay."""
    rows = connection.execute(select(*_COLUMNS).where(_NAMED).order_by(runs.c.id).with_for_update(), {"ids": run_ids})
    refile(connection, [(row.id, _filed(row, Run.FromString(row.brief), row.indexed), set()) for row in rows])
    texts.remove(connection, run_ids)
