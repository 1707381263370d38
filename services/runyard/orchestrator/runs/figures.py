"""The time, usage and delay of runs that are under way. A run's row gets them only as it waits or ends."""

import time
from collections import OrderedDict

from runyard.kit.messages import add_usage
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.fold import Fold
from runyard.orchestrator.engine.log import read_log
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.message_pb2 import Usage
from runyard.v1.run_pb2 import RUN_STATE_RUNNING, Run

REMEMBERED_RUNS = 2000


class _Tally:
    def __init__(self) -> None:
        self.sequence, self.fold, self.usage = 0, Fold(), Usage()

    def add(self, entry: LogEntry) -> None:
        # Two callers may be reading the same entries.
        if (event := entry.event).sequence <= self.sequence:
            return
        self.sequence = event.sequence
        self.fold.keep_time(entry)
        if event.WhichOneof("kind") in ("model_finished", "tool_finished", "context_assembled"):
            self.fold.delay = None
        add_usage(self.usage, event.model_finished.usage)
        add_usage(self.usage, event.model_failed.usage)


class Figures:
    """It remembers how far it has read each log, so that asking again costs only what is new."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tallies: OrderedDict[str, _Tally] = OrderedDict()

    async def bring_up_to_date(self, run: Run, row: Record) -> None:
        if row.ended_at is not None or not (row.state == RUN_STATE_RUNNING or run.HasField("delay")):
            return
        tally = self._tallies.setdefault(row.id, _Tally())
        self._tallies.move_to_end(row.id)
        if len(self._tallies) > REMEMBERED_RUNS:
            self._tallies.popitem(last=False)
        async for entry in read_log(self._database, row, tally.sequence):
            tally.add(entry)
        fold = tally.fold
        since_last_entry = time.time() - fold.last_time if fold.last_time and not fold.parked else 0
        run.active_time.FromMicroseconds(max(0, round((fold.active_seconds + since_last_entry) * 1e6)))
        run.usage.CopyFrom(tally.usage)
        run.ClearField("delay")
        if fold.delayed or fold.delay_lasts():
            run.MergeFrom(Run(delay=fold.delay))
