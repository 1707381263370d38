"""Makes a run's owner die at a chosen entry of its log. Another takes the run over, as after a real crash."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch
from weakref import WeakSet

from sqlalchemy import update

from runyard.orchestrator.engine import scheduler
from runyard.orchestrator.engine.log import Rider, RunLog, until_cancelled
from runyard.orchestrator.engine.tables import runs
from runyard.v1.log_pb2 import LogEntry


class Crash(NamedTuple):
    sequence: int
    # Whether the entry reaches the database first.
    stored: bool


@contextmanager
def crashes(planned: Mapping[str, Crash]) -> Iterator[dict[str, Crash]]:
    """Crashes one run in each of these conversations, in this process. Gives the crashes that are yet to come."""
    to_come, dead, dying = dict(planned), WeakSet[RunLog](), set()
    append, flush = RunLog.append, RunLog.flush

    async def die(log: RunLog) -> None:
        await flush(log)
        log._on_lost()
        # It is freed at once, to keep the test short.
        held = (runs.c.id == log._run.id) & (runs.c.epoch == log._run.epoch) & runs.c.owner.is_not(None)
        await log._database.execute(update(runs).where(held).values(due_at=0, owner=None))

    def append_or_die(log: RunLog, entry: LogEntry, rider: Rider | None = None) -> None:
        if log in dead:
            return
        sequence, stored = to_come.get(log._run.conversation_id, (None, True))
        if sequence != len(log.entries) + 1:
            append(log, entry, rider)
            return
        if stored:
            append(log, entry, rider)
        del to_come[log._run.conversation_id]
        dead.add(log)
        dying.add(asyncio.create_task(die(log)))

    async def flush_unless_dead(log: RunLog) -> None:
        await (until_cancelled() if log in dead else flush(log))

    with (
        patch.multiple(RunLog, append=append_or_die, flush=flush_unless_dead),
        patch.object(scheduler, "SWEEP_SECONDS", 0.05),
    ):
        yield to_come
