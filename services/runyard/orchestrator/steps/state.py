"""What all of a run's steps share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from sqlalchemy import Connection

from runyard.kit.identity import Caller
from runyard.kit.node import Node
from runyard.kit.retry import patiently
from runyard.kit.sql import Record
from runyard.orchestrator.engine.log import RunLog, until_cancelled
from runyard.orchestrator.runs.watching import Feed
from runyard.orchestrator.steps.budget import Budget
from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.message_pb2 import Error, ToolCall
from runyard.v1.run_pb2 import RUN_STATE_FAILED, Approval, RunEnding, RunState

if TYPE_CHECKING:
    from grpc.aio import UnaryUnaryMultiCallable

T = TypeVar("T")
Request = TypeVar("Request")


@dataclass(slots=True)
class Step:
    log: RunLog
    key: str
    scope: str
    agent: str
    asked: str
    call: ToolCall | None = None

    @classmethod
    def of(cls, log: RunLog, entry: LogEntry) -> "Step":
        return cls(
            log,
            entry.event.step,
            entry.scope,
            entry.event.agent,
            entry.asked,
            entry.call if entry.HasField("call") else None,
        )

    def recorded(self, kind: str) -> list[LogEntry]:
        return [entry for entry in self.log.steps.get(self.key, ()) if entry.event.WhichOneof("kind") == kind]

    def append(
        self, private: dict[str, Any] | None = None, rider: Callable[[Connection], object] | None = None, **event: Any
    ) -> LogEntry:
        """Appends an event. `private` holds fields of the entry that watchers do not see."""
        fields: dict[str, Any] = {"event": {"step": self.key, "agent": self.agent, **event}, **(private or {})}
        entry = LogEntry(scope=self.scope, asked=self.asked, call=self.call, **fields)
        self.log.append(entry, rider)
        return entry


class LiveRun:
    """A run while this replica holds it."""

    def __init__(
        self, node: Node, row: Record, spec: RunSpec, log: RunLog, feed: Feed, attention: asyncio.Event
    ) -> None:
        self.node, self.row, self.spec, self.log, self.feed = node, row, spec, log, feed
        self.options = spec.request.options
        self.caller = Caller(row.tenant, row.user_id, spec.role, spec.actor)
        self.budget = Budget(spec.limits, log.usage)
        # Set whenever the run may have to end or park.
        self.attention = attention
        self.ending: RunEnding | None = next(log.events("run_ending"), None)
        self.awaited: dict[str, asyncio.Future[Approval]] = {}
        self._counted: dict[str, set[str]] = {
            kind: {step.key for step in self.steps(kind)} for kind in ("tool", "member")
        }
        self.calls_in_flight = 0
        self._branches = 1
        self._opened: set[str] = set()

    def steps(self, kind: str) -> list[Step]:
        """The recorded steps of one kind."""
        firsts = (entries[0] for entries in self.log.steps.values())
        return [Step.of(self.log, entry) for entry in firsts if entry.asked.partition(" ")[0] == kind]

    def count(self, kind: str, steps: Iterable[Step]) -> int:
        """How many steps of a kind the whole run has, with these."""
        self._counted[kind].update(step.key for step in steps)
        return len(self._counted[kind])

    def end(self, state: RunState.ValueType, reason: str, message: str) -> None:
        if self.ending is None:
            self.ending = RunEnding(state=state, error=Error(reason=reason, message=message))
        self.attention.set()

    async def fail(self, reason: str, message: str) -> NoReturn:
        """Fails the whole run, in a way that no strategy can catch."""
        self.end(RUN_STATE_FAILED, reason, message)
        await until_cancelled()

    async def open_step(self, key: str, scope: str, agent: str, asked: str) -> Step:
        if key in self._opened:
            await self.fail("DUPLICATE_STEP", f"the strategy of {agent} used the step key {key!r} twice")
        self._opened.add(key)
        if (entries := self.log.steps.get(key)) and entries[0].asked != asked:
            recorded = entries[0].asked
            await self.fail(
                "STEP_MISMATCH", f"step {key!r} was recorded as {recorded!r}, but is now asked for {asked!r}"
            )
        return Step(self.log, key, scope, agent, asked)

    @asynccontextmanager
    async def reaching_out(self) -> AsyncIterator[None]:
        """Wraps every call to a peer. Nothing goes out before all that led to it is durable."""
        if self.node.lifecycle.draining.is_set():
            await until_cancelled()
        self.calls_in_flight += 1
        try:
            await self.log.flush()
            if self.ending:
                await until_cancelled()
            yield
        finally:
            self.calls_in_flight -= 1
            if self.awaited or self.node.lifecycle.draining.is_set():
                self.attention.set()

    async def call(self, method: "UnaryUnaryMultiCallable[Request, T]", request: Request) -> T:
        """A call that is safe to repeat, tried until a peer answers or the run's time is up."""
        async with self.reaching_out():
            return await patiently(lambda: self.node.peers.call(self.caller, method, request))

    @property
    def idle(self) -> bool:
        """Every branch waits for a person."""
        return len(self.awaited) >= self._branches and not self.calls_in_flight

    async def gather(self, *branches: Coroutine[Any, Any, T]) -> list[T]:
        if len(branches) < 2:
            return [await branch for branch in branches]
        unfinished = len(branches)
        self._branches += unfinished - 1

        def finished(_: object) -> None:
            nonlocal unfinished
            unfinished -= 1
            # The last branch to end hands its place back to the caller.
            if unfinished:
                self._branches -= 1
                self.attention.set()

        tasks = [asyncio.create_task(branch) for branch in branches]
        for task in tasks:
            task.add_done_callback(finished)
        await asyncio.gather(*tasks, return_exceptions=True)
        return [task.result() for task in tasks]
