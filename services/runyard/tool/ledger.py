"""The ledger, which lets each attempt at a write start at most once, on any number of replicas."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection, Executable

from runyard.kit import payloads
from runyard.kit.audit import audit
from runyard.kit.errors import NotFound, Outage
from runyard.kit.ids import new_id
from runyard.kit.node import Lifecycle
from runyard.kit.reloading import outliving
from runyard.kit.retry import pause
from runyard.kit.settings.core import CoreSettings
from runyard.kit.sql import Database, Record
from runyard.tool import attempts
from runyard.tool.attempts import ERASED, Attempt, in_doubt, payload_holder, row_of, success_among
from runyard.tool.calls import Ask
from runyard.tool.outcomes import outcome, still_unknown, unknown
from runyard.v1.tool_pb2 import CallToolResponse, Need, NeedMet

T = TypeVar("T")

RENEWALS_PER_LEASE = 4
POLL_SECONDS = 0.2
# How long a call is kept open for the answer to its server's question.
PAUSE_SECONDS = 3600
LOST = "The tool service lost hold of this call while it was under way."


@dataclass(frozen=True)
class Lease:
    # An earlier try may have taken effect, so only a success settles the call.
    in_doubt: bool
    # Asked just before each send. False once the attempt has been given up for lost.
    held: Callable[[], Awaitable[bool]]
    # Ends the attempt in a need while its work goes on. The work then ends as the attempt that brings the answer.
    ask: Ask


Work = Callable[[Lease], Awaitable[CallToolResponse]]


@dataclass(eq=False)
class _Claim:
    attempt: Attempt
    holder: str
    # A lease runs from no earlier than when it was asked for, however long this process then froze.
    asked_at: float = field(default_factory=time.monotonic)
    paused: asyncio.Future[None] = field(default_factory=asyncio.Future)
    work: asyncio.Task[CallToolResponse | None] | None = None
    answer: asyncio.Task[NeedMet | None] | None = None


class Ledger:
    def __init__(
        self, database: Database, lifecycle: Lifecycle, settings: CoreSettings, instance: str, *, alone: bool
    ) -> None:
        self._database, self._lifecycle = database, lifecycle
        # Twice that of a run, since giving a write up too soon troubles a person.
        self._lease, self._drain_seconds = 2 * settings.lease_seconds, settings.drain_seconds
        self._instance, self._alone = instance, alone
        self._running: dict[tuple[str, str, int], asyncio.Task[CallToolResponse | None]] = {}
        self._held: set[_Claim] = set()
        lifecycle.every(self._lease / RENEWALS_PER_LEASE, self._renew)
        lifecycle.on_drain.append(self._drain)

    async def run(self, attempt: Attempt, work: Work, met: NeedMet | None, *, idempotent: bool) -> CallToolResponse:
        """Does the work, unless this attempt has started before, and gives the attempt's end."""
        while True:
            if attempt.key not in self._running:
                if self._lifecycle.draining.is_set():
                    raise Outage("SHUTTING_DOWN", "this process is stopping; try again")
                # In a task of its own, so that it is finished and recorded even if the caller leaves.
                performing = outliving(self._perform(attempt, work, met, idempotent))
                self._running[attempt.key] = self._lifecycle.spawn(performing)
            response = await asyncio.shield(self._running[attempt.key]) or await self._wait(attempt, idempotent)
            if response:
                return response

    async def settle(self, attempt: Attempt, refusal: CallToolResponse) -> CallToolResponse:
        """Gives an attempt's end without starting it. If it has not started, it ends with the refusal."""
        earlier = await self._read(attempt) if attempt.number else ()
        ending = still_unknown(refusal) if in_doubt(earlier, attempt.number) else refusal
        values = self._values(attempt, ending=outcome(ending), answer=ending.SerializeToString())
        await self._database.execute(attempts.BAR, values)
        response = await self._wait(attempt, would_take_over=False)
        assert response
        return response

    async def _perform(
        self, attempt: Attempt, work: Work, met: NeedMet | None, idempotent: bool
    ) -> CallToolResponse | None:
        """Claims and works. Gives nothing where the ledger may know better, as if the attempt is another's."""
        mine = _Claim(attempt, f"{self._instance}/{new_id('claim')}")
        values = self._values(attempt, me=mine.holder, idempotent=idempotent)

        def claim(connection: Connection) -> Record | None:
            started = partial(audit, connection, attempt.caller, "tool.start", attempt.tool, **attempt.details)
            if met and (last := row_of(earlier, attempt.number - 1)) and last.state == "paused":
                theirs = values | {"me": last.holder, "met": met.SerializeToString()}
                if connection.execute(attempts.HAND_OVER, theirs).first():
                    started()
            row = connection.execute(attempts.CLAIM, values).first()
            if row or (idempotent and (row := connection.execute(attempts.TAKE_OVER, values).first())):
                started()
            # An earlier try at this very claim may have gone through and lost its reply.
            return row or connection.execute(attempts.HOLD, values).first()

        try:
            self._held.add(mine)
            earlier = await self._insist(partial(self._read, attempt)) if attempt.number else ()
            if success_among(earlier) or not (claimed := await self._insist(lambda: self._database.transact(claim))):
                return None
            doubted = bool(claimed.takeovers) or in_doubt(earlier, attempt.number)
            lease = Lease(doubted, partial(self._still_held, mine), partial(self._ask, mine))
            mine.work = self._lifecycle.spawn(outliving(self._finish(mine, work(lease))))
            ends: list[asyncio.Future[Any]] = [mine.work, mine.paused]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            return None if mine.paused.done() else mine.work.result()
        finally:
            del self._running[attempt.key]
            if not mine.work:
                self._held.discard(mine)

    async def _finish(self, claim: _Claim, work: Awaitable[CallToolResponse]) -> CallToolResponse | None:
        try:
            response = await work
            succeeded = outcome(response) == "succeeded"
            # A server may stop waiting for its answer. A success counts at once; a failure is the next attempt's end.
            if claim.answer and not succeeded:
                await claim.answer
            recorded = await self._insist(
                partial(self._record, claim.attempt, attempts.SUCCEED if succeeded else attempts.END, response, claim)
            )
            return response if recorded and not response.outcome_unknown else None
        finally:
            if claim.answer:
                claim.answer.cancel()
            self._held.discard(claim)

    async def _still_held(self, claim: _Claim) -> bool:
        while (moment := time.monotonic()) > claim.asked_at + self._lease:
            values = self._values(claim.attempt, me=claim.holder)
            if not await self._insist(partial(self._database.execute, attempts.HOLD, values)):
                return False
            claim.asked_at = moment
        return True

    async def _ask(self, claim: _Claim, need: Need) -> NeedMet | None:
        if claim.answer and not claim.answer.done():
            return None  # The run still waits on a question that the server has taken back.
        claim.answer = self._lifecycle.spawn(self._pause(claim, need))
        return await asyncio.shield(claim.answer)

    async def _pause(self, claim: _Claim, need: Need) -> NeedMet | None:
        """Waits for any replica to hand the next attempt to this holder."""
        asking = unknown(f"The server stopped in mid-call to ask: {need.prompt}")
        asking.need.CopyFrom(need)
        await self._insist(partial(self._record, claim.attempt, attempts.END, asking, claim, "paused"))
        self._held.discard(claim)
        if not claim.paused.done():
            claim.paused.set_result(None)
        following, began = replace(claim.attempt, number=claim.attempt.number + 1), time.monotonic()
        while (waited := time.monotonic() - began) < PAUSE_SECONDS:
            await asyncio.sleep(min(0.05 + waited / 10, 1, self._lease / RENEWALS_PER_LEASE))
            if row := row_of(await self._insist(partial(self._read, following)), following.number):
                if row.state != "open" or row.holder != claim.holder:
                    break
                claim.attempt, claim.asked_at = following, -math.inf
                self._held.add(claim)
                return NeedMet.FromString(row.response) if await self._still_held(claim) else None
        return None

    async def _wait(self, attempt: Attempt, would_take_over: bool) -> CallToolResponse | None:
        """The attempt's end, or nothing as soon as it can be taken over."""
        # After a database outage every lease has lapsed, so a living holder gets the time to renew.
        grace = 0 if self._alone else self._lease / RENEWALS_PER_LEASE
        give_up_at = math.inf
        while True:
            if task := self._running.get(attempt.key):
                await asyncio.shield(task)
            rows = await self._read(attempt)
            row = success_among(rows) or row_of(rows, attempt.number)
            if row is None:
                return unknown(ERASED)
            if row.state != "open":
                return await self._response(attempt.caller.tenant, row)
            if row.vacant and would_take_over:
                return None
            give_up_at = min(give_up_at, time.monotonic() + grace) if row.lapsed else math.inf
            if time.monotonic() >= give_up_at:
                await self._record(attempt, attempts.GIVE_UP, unknown(LOST))
            else:
                await asyncio.sleep(POLL_SECONDS)

    async def _read(self, attempt: Attempt) -> Sequence[Record]:
        """Every attempt at the same call."""
        return await self._database.fetch(attempts.READ, self._values(attempt))

    async def _response(self, tenant: str, row: Record) -> CallToolResponse:
        try:
            return (await payloads.unpack(self._database, (tenant, row.user_id), CallToolResponse, [row.response]))[0]
        except NotFound:
            return unknown(ERASED)

    async def _record(
        self, attempt: Attempt, move: Executable, ending: CallToolResponse, by: _Claim | None = None, state: str = ""
    ) -> bool:
        packed, state = payloads.pack(ending), state or outcome(ending)
        values = self._values(attempt, ending=state, answer=packed.data, me=by.holder if by else "")

        def record(connection: Connection) -> bool:
            if row := connection.execute(move, values).first():
                payloads.keep(connection, (attempt.caller.tenant, row.user_id), payload_holder(*attempt.key), packed)
                audit(connection, attempt.caller, "tool.finish", row.tool, outcome=state, **attempt.details)
            return row is not None

        return await self._database.transact(record)

    def _values(self, attempt: Attempt, **more: object) -> dict[str, object]:
        return {
            "id": attempt.call_id,
            "scope": attempt.caller.tenant,
            "number": attempt.number,
            "user": attempt.caller.user,
            "run": attempt.run_id,
            "name": attempt.tool,
            "lease": self._lease,
            "living": self._instance if self._alone else "",
            **more,
        }

    async def _insist(self, action: Callable[[], Awaitable[T]]) -> T:
        """Waits out a database outage, but not for ever in a process that has been told to stop."""
        deadline, tries = time.monotonic() + self._drain_seconds, 0
        while True:
            try:
                return await action()
            except Outage:
                if self._lifecycle.draining.is_set() and time.monotonic() > deadline:
                    raise
            await pause(tries := tries + 1)

    async def _renew(self) -> None:
        if held := list(self._held):
            values = {"ids": [claim.attempt.call_id for claim in held], "holders": [claim.holder for claim in held]}
            await self._insist(partial(self._database.execute, attempts.RENEW, values | {"lease": self._lease}))

    async def _drain(self) -> None:
        """A paused call is not waited for: its answer may be an hour away."""
        if tasks := [*self._running.values(), *(claim.work for claim in self._held if claim.work)]:
            await asyncio.wait(tasks)
