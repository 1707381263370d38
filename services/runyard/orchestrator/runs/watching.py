"""Carries events and live text from a run's owner to its watchers, on any replica.

The log is the truth, and this only makes it prompt: a watcher that misses something reads it from SQL. An owner
publishes to the bus only while somebody elsewhere watches.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import bindparam, func, select

from runyard.kit.bus import Bus
from runyard.kit.errors import Outage
from runyard.kit.node import Lifecycle
from runyard.kit.retry import patiently
from runyard.kit.sql import Database
from runyard.orchestrator.engine.log import read_log
from runyard.orchestrator.engine.tables import run_log, runs
from runyard.v1.log_pb2 import LogBatch, LogEntry
from runyard.v1.run_pb2 import RUN_STATE_RUNNING, RunEvent, TextDelta

ASK_TOPIC = "watchers"
POLL_SECONDS = 1.0
POLL_BATCH = 1000
SHARE_SECONDS = 4.0
# A watcher that falls further behind reads from the log instead.
MAX_INBOX = 256
OPENING_EVENTS = 8
# A watcher that is told of this position reads the log, wherever its cursor is.
PAST_THE_END = 2**63

_LAST = select(func.max(run_log.c.sequence)).where(run_log.c.run_id == runs.c.id).scalar_subquery()
_PROGRESS = select(*runs.c["id", "tenant", "user_id", "state", "ended_at"], _LAST.label("sequence")).where(
    runs.c.id.in_(bindparam("ids", expanding=True))
)


def _delta(run_id: str, step: str, agent: str, text: str, offset: int) -> RunEvent:
    return RunEvent(run_id=run_id, step=step, agent=agent, text_delta=TextDelta(text=text, offset=offset))


class Feed:
    """The owner's side of one run."""

    def __init__(self, hub: "Hub", run_id: str, shared: bool) -> None:
        self._hub = hub
        self._run_id = run_id
        self.sequence = 0
        # The run's first events, while they are all that it has. A watcher who comes just after it needs no query.
        self.opening: list[RunEvent] = []
        self._texts: dict[str, tuple[str, list[str]]] = {}
        self._shared_until = time.monotonic() + SHARE_SECONDS if shared else 0.0

    def stored(self, events: Sequence[RunEvent]) -> None:
        self._send(events)
        self.sequence = events[-1].sequence
        self.opening = [*self.opening, *events] if self.sequence <= OPENING_EVENTS else []

    def text(self, step: str, agent: str, piece: str, offset: int) -> None:
        self._texts.setdefault(step, (agent, []))[1].append(piece)
        self._send([_delta(self._run_id, step, agent, piece, offset)])

    def end_text(self, step: str) -> str:
        """Gives the step's text so far."""
        return "".join(self._texts.pop(step, ("", []))[1])

    def repeat_text(self, share: bool = False) -> None:
        """Sends each open step's text so far. Watchers drop what they already have."""
        if share:
            self._shared_until = time.monotonic() + SHARE_SECONDS
        self._send(
            [_delta(self._run_id, step, agent, "".join(pieces), 0) for step, (agent, pieces) in self._texts.items()]
        )

    def _send(self, events: Sequence[RunEvent]) -> None:
        self._hub.deliver(self._run_id, self.sequence, events)
        if self._shared_until > time.monotonic():
            batch = LogBatch(after_sequence=self.sequence, entries=[LogEntry(event=event) for event in events])
            self._hub.bus.publish(f"run:{self._run_id}", batch.SerializeToString())


class _Watcher:
    """Puts what arrives, in any order and perhaps twice, into one sequence with no gap."""

    def __init__(self, cursor: int) -> None:
        self.cursor = cursor
        self.inbox: deque[tuple[int, Sequence[RunEvent]]] = deque(maxlen=MAX_INBOX)
        self.arrived = asyncio.Event()
        self.lacks_text = False
        self._shown: dict[str, int] = {}

    def accept(self, event: RunEvent, after: int) -> Iterator[RunEvent]:
        if not event.sequence:
            if after < self.cursor:
                return  # Its attempt may have been discarded since.
            if event.text_delta.offset <= self._shown.get(event.step, 0):
                yield from self._new_text(event, event.text_delta.text, event.text_delta.offset)
            else:
                self.lacks_text = True
        elif event.sequence > self.cursor:
            if event.HasField("model_finished") and event.step in self._shown:
                yield from self._new_text(event, event.model_finished.text, 0)
            # Other events, such as `model_spending`, come in the middle of a step's text.
            if event.HasField("model_finished") or event.HasField("text_discarded"):
                self._shown.pop(event.step, None)
            self.cursor = event.sequence
            yield event
        elif event.sequence == self.cursor:
            # The owner has caught up with this watcher, which may have dropped text meanwhile.
            self.lacks_text = True

    def _new_text(self, event: RunEvent, text: str, offset: int) -> Iterator[RunEvent]:
        shown = self._shown.get(event.step, 0)
        if new := text[shown - offset :]:
            self._shown[event.step] = shown + len(new)
            as_it_is = offset == shown and not event.sequence
            yield event if as_it_is else _delta(event.run_id, event.step, event.agent, new, shown)


class Hub:
    def __init__(self, database: Database, bus: Bus, lifecycle: Lifecycle) -> None:
        self._database, self.bus = database, bus
        # Only on PostgreSQL can another process hold a run.
        self._alone = not database.postgres
        self._feeds: dict[str, Feed] = {}
        self._watchers: dict[str, set[_Watcher]] = {}
        self._closed = False
        if not self._alone:
            lifecycle.on_ready.append(lambda: self.bus.listen(ASK_TOPIC, self._asked))
            lifecycle.every(POLL_SECONDS, self._poll)

    def open_feed(self, run_id: str, resumed: bool) -> Feed:
        feed = self._feeds[run_id] = Feed(self, run_id, shared=resumed and not self._alone)
        return feed

    def close_feed(self, run_id: str, feed: Feed) -> None:
        if self._feeds.get(run_id) is feed:
            del self._feeds[run_id]
            # Its owner may have been replaced long before, and then the feed told its watchers nothing.
            self.deliver(run_id, PAST_THE_END, ())

    def deliver(self, run_id: str, after: int, events: Sequence[RunEvent]) -> None:
        for watcher in self._watchers.get(run_id, ()):
            watcher.inbox.append((after, events))
            watcher.arrived.set()

    def _asked(self, run_id: bytes) -> None:
        if feed := self._feeds.get(run_id.decode()):
            feed.repeat_text(share=True)

    async def _ask_owner(self, run_id: str, running: bool = True) -> None:
        def received(data: bytes) -> None:
            batch = LogBatch.FromString(data)
            self.deliver(run_id, batch.after_sequence, [entry.event for entry in batch.entries])

        if feed := self._feeds.get(run_id):
            feed.repeat_text()
        elif not self._alone and run_id in self._watchers:
            await self.bus.listen(f"run:{run_id}", received)
            if running:
                self.bus.publish(ASK_TOPIC, run_id.encode())

    async def _poll(self) -> None:
        """Covers lost messages and changes of owner, for all watched runs together."""
        elsewhere = list(self._watchers.keys() - self._feeds.keys())
        for start in range(0, len(elsewhere), POLL_BATCH):
            for run in await self._database.fetch(_PROGRESS, {"ids": elsewhere[start : start + POLL_BATCH]}):
                # A finished run's watchers go to the log even if their cursor is past its end.
                self.deliver(run.id, run.sequence if run.ended_at is None else PAST_THE_END, ())
                await self._ask_owner(run.id, run.state == RUN_STATE_RUNNING)

    @contextmanager
    def _registered(self, run_id: str, cursor: int) -> Iterator[_Watcher]:
        watcher = _Watcher(cursor)
        self._watchers.setdefault(run_id, set()).add(watcher)
        try:
            yield watcher
        finally:
            self._watchers[run_id].remove(watcher)
            if not self._watchers[run_id]:
                del self._watchers[run_id]
                self.bus.ignore(f"run:{run_id}")

    async def watch(self, run_id: str, cursor: int) -> AsyncGenerator[RunEvent, None]:
        """Every event after the cursor, and live text, until the run finishes."""
        with self._registered(run_id, cursor) as watcher:
            feed = self._feeds.get(run_id)
            behind, watcher.lacks_text = feed is None or feed.sequence != cursor, True
            if feed and cursor < feed.sequence == len(feed.opening):
                behind = False
                watcher.inbox.append((0, feed.opening))
            while True:
                if behind:
                    progress = await patiently(lambda: self._database.fetch_one(_PROGRESS, {"ids": [run_id]}))
                    if progress and progress.sequence > watcher.cursor:
                        async for entry in read_log(self._database, progress, watcher.cursor):
                            for event in watcher.accept(entry.event, 0):
                                yield event
                                if event.HasField("run_finished"):
                                    return
                    if progress is None or progress.ended_at is not None:
                        return
                    behind, watcher.lacks_text = False, True
                if watcher.inbox:
                    after, events = watcher.inbox.popleft()
                    behind = after > watcher.cursor
                    for received in () if behind else events:
                        for event in watcher.accept(received, after):
                            yield event
                        if received.HasField("run_finished"):
                            return
                elif self._closed:
                    raise Outage("SHUTTING_DOWN", "this replica is stopping; the run goes on, so watch it again")
                else:
                    watcher.arrived.clear()
                    await self._wait(run_id, watcher)

    async def position(self, run_id: str) -> int:
        """The sequence of the run's last stored event."""
        progress = await self._database.fetch_one(_PROGRESS, {"ids": [run_id]})
        return int(progress.sequence) if progress else 0

    async def _wait(self, run_id: str, watcher: _Watcher) -> None:
        if watcher.lacks_text:
            watcher.lacks_text = False
            await self._ask_owner(run_id)
        await watcher.arrived.wait()

    def close(self) -> None:
        self._closed = True
        for run_id in self._watchers:
            self.deliver(run_id, 0, ())
