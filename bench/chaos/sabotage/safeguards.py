"""Each breaks one safeguard in this process, to show that the chaos check and the simulation can fail."""

from sqlalchemy import bindparam, select

import runyard.mesh  # noqa: F401
from runyard.kit.sql import upsert
from runyard.orchestrator.engine import leases, log
from runyard.orchestrator.engine.tables import run_log, runs
from runyard.tool import ledger


def fence():
    """An append that ignores the epoch, by an owner that never checks whether it still is one."""
    this_run = runs.c.id == bindparam("run")
    insert = upsert(run_log).values(run_id=bindparam("run"), sequence=bindparam("last"), batch=bindparam("data"))
    overwrite = insert.on_conflict_do_update(
        index_elements=["run_id", "sequence"], set_={"batch": insert.excluded.batch}
    )
    log._APPEND = overwrite.returning(
        select(runs.c.signals).where(this_run).scalar_subquery(), bindparam("held_epoch", 0)
    )
    leases._SIGNALS = select(*leases._SIGNALS.selected_columns).where(this_run)


def no_ledger():
    """A write that is sent whenever it is asked for."""

    async def held():
        return True

    async def run(self, attempt, work, met, *, idempotent):
        return await work(ledger.Lease(False, held, None))

    ledger.Ledger.run = run


SABOTAGES = {"fence": fence, "ledger": no_ledger}
