"""Loaded into each replica by `--sabotage`, to show that the chaos check can fail."""

import os

import runyard.mesh  # noqa: F401

if os.environ["SABOTAGE"] == "fence":
    from sqlalchemy import bindparam, literal

    from runyard.kit.sql import upsert
    from runyard.orchestrator.engine import held, log
    from runyard.orchestrator.engine.tables import run_log

    # An append that ignores the epoch, by an owner that never checks whether it still is one.
    insert = upsert(run_log).values(run_id=bindparam("run"), sequence=bindparam("last"), batch=bindparam("data"))
    overwrite = insert.on_conflict_do_update(
        index_elements=["run_id", "sequence"], set_={"batch": insert.excluded.batch}
    )
    log._APPEND = overwrite.returning(literal(0), bindparam("held_epoch", 0))
    notify = held.Signals.notify
    held.Signals.notify = lambda self, count=None: count is not None and notify(self, count)
else:
    from runyard.tool import ledger

    async def held():
        return True

    # A write that is sent whenever it is asked for.
    ledger.Ledger.run = lambda self, attempt, work, idempotent: work(ledger.Lease(False, held))
