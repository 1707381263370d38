"""Loaded into each replica by `--sabotage`, to show that the chaos check can fail."""

import os

import runyard.mesh  # noqa: F401

if os.environ["SABOTAGE"] == "fence":
    from sqlalchemy import bindparam

    from runyard.kit.sql import upsert
    from runyard.orchestrator.engine import log
    from runyard.orchestrator.engine.tables import run_log
    from runyard.orchestrator.runs import execution

    # An append that ignores the epoch, by an owner that never checks whether it still is one.
    insert = upsert(run_log).values(run_id=bindparam("run"), sequence=bindparam("last"), data=bindparam("batch"))
    overwrite = insert.on_conflict_do_update(index_elements=["run_id", "sequence"], set_={"data": insert.excluded.data})
    log._APPEND = overwrite.returning(run_log.c.sequence, bindparam("held_epoch", 0))
    notify = execution.Execution.notify
    execution.Execution.notify = lambda self, signals=None: signals is not None and notify(self, signals)
else:
    from runyard.tool import ledger

    async def held():
        return True

    # A write that is sent whenever it is asked for.
    ledger.Ledger.run = lambda self, attempt, work, idempotent: work(ledger.Lease(False, held))
