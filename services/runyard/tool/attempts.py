"""The rows of the ledger, and the statements that move them.

An attempt is a row. Whoever inserts it as open holds it, under a lease, and nobody else may send it. It moves only so:

    (none) -> open                            a claim
    (none) -> open, for another holder        it carries the answer for which that holder paused the attempt before
    (none) -> failed                          a bar: the attempt was refused or settled before it started
    open -> succeeded | failed | unknown      its holder records the end
    open -> in_need                           it took no effect, for lack of a sign-in or an answer
    open -> paused                            the server asked something in mid-call, and the holder keeps the call open
    open -> unknown                           its lease lapsed
    open -> open, with a new holder           its lease lapsed, and the tool is idempotent
    unknown | paused -> succeeded             its holder learned of a success after all
    any -> erased                             its user was erased

Every move is one conditional statement, so each may be repeated when its reply is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, bindparam, select

from runyard.kit import payloads
from runyard.kit.identity import Caller
from runyard.kit.sql import Record, now, upsert
from runyard.tool.outcomes import unknown
from runyard.tool.tables import tool_calls

# An idempotent call that takes its replica down every time must not go on for ever.
MAX_TAKEOVERS = 5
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
    statement = tool_calls.update().where(_attempt, condition).values(**values)
    return statement.returning(_row.tool, _row.takeovers, _row.user_id)


_holding: dict[str, Any] = {"holder": bindparam("me"), "lease_until": _expiry}
_ending: dict[str, Any] = {"state": bindparam("ending"), "response": bindparam("answer")}
CLAIM = _insert(state="open", repeatable=bindparam("idempotent"), **_holding)
HAND_OVER = _insert(state="open", repeatable=bindparam("idempotent"), response=bindparam("met"), **_holding)
BAR = _insert(**_ending)
HOLD = _update(_mine, lease_until=_expiry)
TAKE_OVER = _update(_vacant, takeovers=_row.takeovers + 1, **_holding)
SUCCEED = _update(_open | (_row.state == "unknown") | (_row.state == "paused"), **_ending)
END = _update(_mine, **_ending)
GIVE_UP = _update(_lapsed, **_ending)
READ = select(
    *_row["attempt", "state", "holder", "user_id", "response"], _lapsed.label("lapsed"), _vacant.label("vacant")
).where(_call)
RENEW = (
    tool_calls.update()
    .where(_open, _row.call_id.in_(bindparam("ids")), _row.holder.in_(bindparam("holders")))
    .values(lease_until=_expiry)
)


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


def row_of(rows: Sequence[Record], number: int) -> Record | None:
    return next((row for row in rows if row.attempt == number), None)


def success_among(rows: Sequence[Record]) -> Record | None:
    """A success of any attempt is the answer for all of them."""
    return next((row for row in rows if row.state == "succeeded"), None)


def in_doubt(rows: Sequence[Record], number: int) -> bool:
    """Whether an attempt before this one may have taken effect. Only one that ended in a need surely did not.

    Any other is followed only when its end is doubted, even if its row says `failed` or is gone: the database may have
    been restored, or the attempt may have been an earlier run's, and pruned with it.
    """
    return sum(row.state == "in_need" and row.attempt < number for row in rows) < number


def payload_holder(call_id: str, tenant: str, number: int) -> str:
    return f"call:{number}:{len(tenant)}:{tenant}:{call_id}"


def erase(connection: Connection, tenant: str, user: str) -> None:
    """The bare ids stay, or a stale orchestrator could start one of these calls again."""
    nothing = {"user_id": "", "tool": "", "state": "erased", "response": unknown(ERASED).SerializeToString()}
    _release(connection, tool_calls.update().where(_row.tenant == tenant, _row.user_id == user).values(nothing))


def prune(connection: Connection, tenant: str, run_ids: Sequence[str]) -> None:
    _release(connection, tool_calls.delete().where(_row.tenant == tenant, _row.run_id.in_(list(run_ids))))


def _release(connection: Connection, change: Any) -> None:
    rows = connection.execute(change.returning(_row.call_id, _row.tenant, _row.attempt)).all()
    payloads.release(connection, (payload_holder(*row) for row in rows))
