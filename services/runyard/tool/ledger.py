"""The ledger, which lets each attempt at a write start at most once, on any number of replicas.

An attempt is a row. Whoever inserts it as open holds it, under a lease, and nobody else may send it. It moves only so:

    (none) -> open                            a claim
    (none) -> failed                          a bar: the attempt was refused or settled before it started
    open -> succeeded | failed | unknown      its holder records the end
    open -> in_need                           it took no effect, for lack of a sign-in or an answer
    open -> unknown                           its lease lapsed
    open -> open, with a new holder           its lease lapsed, and the tool is idempotent
    unknown -> succeeded                      a holder that was given up for dead had succeeded after all
    any -> erased                             its user was erased

Every move is one conditional statement, so each may be repeated when its reply is lost.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Executable, bindparam, select

from runyard.kit.audit import audit
from runyard.kit.errors import Outage
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.node import Node
from runyard.kit.retry import pause
from runyard.kit.sql import Record, now, upsert
from runyard.tool.outcomes import outcome, still_unknown, unknown
from runyard.tool.tables import tool_calls
from runyard.v1.tool_pb2 import CallToolResponse

T = TypeVar("T")

# An idempotent call that takes its replica down every time must not go on for ever.
MAX_TAKEOVERS = 5
RENEWALS_PER_LEASE = 4
POLL_SECONDS = 0.2
LOST = "The tool service stopped while this call was under way."
ERASED = "The record of this call has been erased."

_row = tool_calls.c
_call = (_row.call_id == bindparam("id")) & (_row.tenant == bindparam("scope"))
_attempt = _call & (_row.attempt == bindparam("number"))
_open = _row.state == "open"
_mine = _open & (_row.holder == bindparam("me"))
_expiry = now() + bindparam("lease")
# Where a process runs alone, what another process holds is dead. Elsewhere `living` is a prefix of every holder.
_lapsed = _open & ((_row.lease_until < now()) | ~_row.holder.startswith(bindparam("living")))
_vacant = _lapsed & _row.repeatable & (_row.takeovers < MAX_TAKEOVERS)
_identity: dict[str, Any] = {"call_id": bindparam("id"), "tenant": bindparam("scope"), "attempt": bindparam("number")}


def _insert(**values: Any) -> Executable:
    about: dict[str, Any] = {"user_id": bindparam("user"), "run_id": bindparam("run"), "tool": bindparam("name")}
    return upsert(tool_calls).values(**_identity, **about, **values).on_conflict_do_nothing().returning(_row.takeovers)


def _update(condition: ColumnElement[bool], **values: Any) -> Executable:
    return tool_calls.update().where(_attempt, condition).values(**values).returning(_row.tool, _row.takeovers)


_ending: dict[str, Any] = {"state": bindparam("ending"), "response": bindparam("answer")}
_CLAIM = _insert(state="open", holder=bindparam("me"), lease_until=_expiry, repeatable=bindparam("idempotent"))
_BAR = _insert(**_ending)
_HOLD = _update(_mine, lease_until=_expiry)
_TAKE_OVER = _update(_vacant, holder=bindparam("me"), lease_until=_expiry, takeovers=_row.takeovers + 1)
_SUCCEED = _update(_open | (_row.state == "unknown"), **_ending)
_FAIL = _update(_mine, **_ending)
_GIVE_UP = _update(_lapsed, **_ending)
_READ = select(_row.attempt, _row.state, _row.response, _lapsed.label("lapsed"), _vacant.label("vacant")).where(_call)
_RENEW = (
    tool_calls.update()
    .where(_open, _row.call_id.in_(bindparam("ids")), _row.holder.in_(bindparam("holders")))
    .values(lease_until=_expiry)
)


def erasure(tenant: str, user: str) -> Executable:
    """The bare ids stay, or a stale orchestrator could start one of these calls again."""
    nothing = {"user_id": "", "tool": "", "state": "erased", "response": unknown(ERASED).SerializeToString()}
    return tool_calls.update().where(_row.tenant == tenant, _row.user_id == user).values(nothing)


def pruning(tenant: str, run_ids: Sequence[str]) -> Executable:
    return tool_calls.delete().where(_row.tenant == tenant, _row.run_id.in_(list(run_ids)))


@dataclass(frozen=True)
class Attempt:
    caller: Caller
    call_id: str
    number: int
    run_id: str
    tool: str = ""

    @property
    def key(self) -> tuple[str, str, int]:
        return self.call_id, self.caller.tenant, self.number

    @property
    def details(self) -> dict[str, str | int]:
        return {"run_id": self.run_id, "call_id": self.call_id, "attempt": self.number}


@dataclass(frozen=True)
class Lease:
    # An earlier try may have taken effect, so only a success settles the call.
    in_doubt: bool
    # Asked just before each send. False once the attempt has been given up for lost.
    held: Callable[[], Awaitable[bool]]


Work = Callable[[Lease], Awaitable[CallToolResponse]]


def _success(rows: Sequence[Record]) -> CallToolResponse | None:
    """A success of any attempt is the answer for all of them."""
    return next((CallToolResponse.FromString(row.response) for row in rows if row.state == "succeeded"), None)


def _in_doubt(rows: Sequence[Record], number: int) -> bool:
    """Whether an attempt before this one may have taken effect. Only one that ended in a need surely did not.

    Any other is followed only when its end is doubted, even if its row says `failed` or is gone: the database may have
    been restored, or the attempt may have been an earlier run's, and pruned with it.
    """
    return sum(row.state == "in_need" and row.attempt < number for row in rows) < number


class Ledger:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._database = node.database
        self._lease = node.settings.lease_seconds
        self._running: dict[tuple[str, str, int], asyncio.Task[CallToolResponse | None]] = {}
        self._held: dict[str, Attempt] = {}
        node.lifecycle.every(self._lease / RENEWALS_PER_LEASE, self._renew)
        node.lifecycle.on_drain.append(self._drain)

    async def run(self, attempt: Attempt, work: Work, *, idempotent: bool) -> CallToolResponse:
        """Does the work, unless this attempt has started before, and gives the attempt's end."""
        while True:
            if attempt.key not in self._running:
                if self._node.lifecycle.draining.is_set():
                    raise Outage("SHUTTING_DOWN", "this process is stopping; try again")
                # In a task of its own, so that it is finished and recorded even if the caller leaves.
                self._running[attempt.key] = self._node.lifecycle.spawn(self._perform(attempt, work, idempotent))
            response = await asyncio.shield(self._running[attempt.key]) or await self._wait(attempt, idempotent)
            if response:
                return response

    async def settle(self, attempt: Attempt, refusal: CallToolResponse) -> CallToolResponse:
        """Gives an attempt's end without starting it. If it has not started, it ends with the refusal."""
        earlier = await self._database.fetch(_READ, self._values(attempt)) if attempt.number else ()
        ending = still_unknown(refusal) if _in_doubt(earlier, attempt.number) else refusal
        await self._database.execute(_BAR, self._values(attempt, ending))
        response = await self._wait(attempt, would_take_over=False)
        assert response
        return response

    async def _perform(self, attempt: Attempt, work: Work, idempotent: bool) -> CallToolResponse | None:
        """Claims, works and records. Gives nothing where the ledger may know better, as if the attempt is another's."""
        me = f"{self._node.instance}/{new_id('claim')}"
        values = self._values(attempt, me=me, idempotent=idempotent)
        asked_at = time.monotonic()

        def claim(connection: Connection) -> Record | None:
            row = connection.execute(_CLAIM, values).first()
            if row or (idempotent and (row := connection.execute(_TAKE_OVER, values).first())):
                audit(connection, attempt.caller, "tool.start", attempt.tool, **attempt.details)
            # An earlier try at this very claim may have gone through and lost its reply.
            return row or connection.execute(_HOLD, values).first()

        async def held() -> bool:
            # A lease runs from no earlier than when it was asked for, however long this process then froze.
            nonlocal asked_at
            while (moment := time.monotonic()) > asked_at + self._lease:
                if not await self._insist(lambda: self._database.execute(_HOLD, values)):
                    return False
                asked_at = moment
            return True

        try:
            self._held[me] = attempt
            if not (claimed := await self._insist(lambda: self._database.transact(claim))):
                return None
            earlier = await self._insist(lambda: self._database.fetch(_READ, values)) if attempt.number else ()
            in_doubt = bool(claimed.takeovers) or _in_doubt(earlier, attempt.number)
            response = _success(earlier) or await work(Lease(in_doubt, held))
            move = _SUCCEED if outcome(response) == "succeeded" else _FAIL
            recorded = await self._insist(lambda: self._record(attempt, move, response, me))
            return response if recorded and not response.outcome_unknown else None
        finally:
            del self._running[attempt.key], self._held[me]

    async def _wait(self, attempt: Attempt, would_take_over: bool) -> CallToolResponse | None:
        """The attempt's end, or nothing as soon as it can be taken over."""
        # After a database outage every lease has lapsed, so a living holder gets the time to renew.
        grace = 0 if self._node.alone else self._lease / RENEWALS_PER_LEASE
        give_up_at = math.inf
        while True:
            if task := self._running.get(attempt.key):
                await asyncio.shield(task)
            rows = await self._database.fetch(_READ, self._values(attempt))
            if success := _success(rows):
                return success
            row = next((row for row in rows if row.attempt == attempt.number), None)
            if row is None:
                return unknown(ERASED)
            if row.state != "open":
                return CallToolResponse.FromString(row.response)
            if row.vacant and would_take_over:
                return None
            give_up_at = min(give_up_at, time.monotonic() + grace) if row.lapsed else math.inf
            if time.monotonic() >= give_up_at:
                await self._record(attempt, _GIVE_UP, unknown(LOST))
            else:
                await asyncio.sleep(POLL_SECONDS)

    async def _record(self, attempt: Attempt, move: Executable, response: CallToolResponse, me: str = "") -> bool:
        values = self._values(attempt, response, me=me)

        def record(connection: Connection) -> bool:
            if row := connection.execute(move, values).first():
                audit(connection, attempt.caller, "tool.finish", row.tool, outcome=outcome(response), **attempt.details)
            return row is not None

        return await self._database.transact(record)

    def _values(self, attempt: Attempt, ending: CallToolResponse | None = None, **more: object) -> dict[str, object]:
        if ending:
            more |= {"ending": outcome(ending), "answer": ending.SerializeToString()}
        return {
            "id": attempt.call_id,
            "scope": attempt.caller.tenant,
            "number": attempt.number,
            "user": attempt.caller.user,
            "run": attempt.run_id,
            "name": attempt.tool,
            "lease": self._lease,
            "living": self._node.instance if self._node.alone else "",
            **more,
        }

    async def _insist(self, action: Callable[[], Awaitable[T]]) -> T:
        """Waits out a database outage, but not for ever in a process that has been told to stop."""
        deadline, tries = time.monotonic() + self._node.settings.drain_seconds, 0
        while True:
            try:
                return await action()
            except Outage:
                if self._node.lifecycle.draining.is_set() and time.monotonic() > deadline:
                    raise
            await pause(tries := tries + 1)

    async def _renew(self) -> None:
        if self._held:
            ids = [attempt.call_id for attempt in self._held.values()]
            values = {"ids": ids, "holders": list(self._held), "lease": self._lease}
            await self._insist(lambda: self._database.execute(_RENEW, values))

    async def _drain(self) -> None:
        if self._running:
            await asyncio.wait(self._running.values())
