"""Accepts runs."""

import hashlib
import time
from contextlib import ExitStack
from typing import Any

from sqlalchemy import Connection, Double, bindparam, func, select

from runyard.kit import payloads
from runyard.kit.attachments import set_apart
from runyard.kit.audit import audit
from runyard.kit.bus import Bus
from runyard.kit.errors import AlreadyExists, FailedPrecondition, ResourceExhausted, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id, new_id
from runyard.kit.messages import timestamp
from runyard.kit.node import Lifecycle
from runyard.kit.settings.core import Limits
from runyard.kit.sharing import offload
from runyard.kit.sql import Database, Record, now, upsert
from runyard.orchestrator.engine.fairness import Sender
from runyard.orchestrator.engine.log import read_spec
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.engine.tables import RUN_FORMAT, brief_columns, run_log, runs
from runyard.orchestrator.runs.apart import attachments_of, follow, precedent_of
from runyard.orchestrator.runs.exchanges import Exchange, joins
from runyard.orchestrator.runs.pinning import Pinner
from runyard.orchestrator.runs.queries import RunQueries
from runyard.orchestrator.runs.repeats import Repeats
from runyard.orchestrator.runs.sign_ins import SignIns
from runyard.v1.log_pb2 import RunSpec
from runyard.v1.orchestrator_pb2 import ReplayRunRequest
from runyard.v1.run_pb2 import (
    RUN_PURPOSE_ORDINARY,
    RUN_PURPOSE_REPLAY,
    RUN_PURPOSE_TEST,
    RUN_STATE_QUEUED,
    RUN_STATE_RUNNING,
    CreateRunRequest,
    Run,
)

_INSERT = (
    upsert(runs)
    .values(due_at=now() + bindparam("due_in", type_=Double()), orphaned=False, signals=0, format=RUN_FORMAT)
    .on_conflict_do_nothing()
    .returning(runs)
)
_INSERT_SPEC = run_log.insert()
_BY_REQUEST = select(runs).where(runs.c.request_key == bindparam("request_key"))
_IN_CONVERSATION = [column == bindparam(column.name) for column in runs.c["tenant", "user_id", "conversation_id"]]
# One statement, so that both come from the same snapshot.
_PLACE_IN_LINE = select(
    select(func.max(runs.c.turn)).where(*_IN_CONVERSATION).scalar_subquery(),
    select(runs.c.id)
    .where(*_IN_CONVERSATION, runs.c.ended_at.is_(None))
    .order_by(runs.c.turn.desc())
    .limit(1)
    .scalar_subquery(),
)


def _digest(request: CreateRunRequest, replay_of: str = "") -> str:
    """The same for a request and its retry."""
    body = CreateRunRequest()
    body.CopyFrom(request)
    body.ClearField("joining")
    return hashlib.sha256(replay_of.encode() + body.SerializeToString(deterministic=True)).hexdigest()


def _sender(caller: Caller) -> Sender:
    return Sender(caller.tenant, caller.actor, caller.user)


def _new_run(caller: Caller, request: CreateRunRequest, spec: RunSpec, replay_of: str, trigger: str) -> Run:
    agent = spec.agents[spec.root]
    return Run(
        id=new_id("run"),
        conversation_id=request.conversation_id or new_id("conv"),
        trace_id=spec.traceparent[3:35],
        agent=agent.name,
        agent_version=agent.version,
        user=caller.user,
        input=request.input,
        create_time=timestamp(time.time()),
        replay_of=replay_of,
        labels=request.labels,
        trigger=trigger,
        started_by=caller.actor if caller.actor != caller.user else "",
        purpose=spec.apart.purpose or RUN_PURPOSE_ORDINARY,
    )


class Intake:
    def __init__(
        self,
        database: Database,
        bus: Bus,
        lifecycle: Lifecycle,
        limits: Limits,
        pinner: Pinner,
        scheduler: Scheduler,
        queries: RunQueries,
        sign_ins: SignIns,
    ) -> None:
        self._sign_ins, self._repeats = sign_ins, Repeats(database)
        self._database, self._bus, self._lifecycle, self._limits = database, bus, lifecycle, limits
        self._pinner, self._scheduler, self._queries = pinner, scheduler, queries

    async def accept(
        self,
        caller: Caller,
        request: CreateRunRequest,
        precedent: RunSpec | None = None,
        *,
        trigger: str = "",
        restored: bool = False,
    ) -> Run:
        """Once this returns, the run will finish. The same request id gives the same run.

        A run with a `precedent` is apart. One that a `restored` database may already have made once, and
        forgotten, asks before each write.
        """
        of = precedent.apart.run_id if precedent else ""
        tokens = await self._sign_ins.take_tokens(caller, request)
        keys: dict[str, str | None] = {"request_key": None, "request_hash": None, "exchange": None}
        if request.request_id:
            keys["request_key"] = derived_id("req", caller.tenant, caller.user, request.request_id)
            keys["request_hash"] = _digest(request, of)
        if request.joining and (joined := await self._join(caller, request, keys)):
            return await self._rejoin(caller, joined, tokens)
        with ExitStack() as place_in_queue:
            try:
                place_in_queue.enter_context(self._scheduler.admission.arrival(_sender(caller)))
                await self._check_rate(caller)
                spec = await self._pinner.pin(caller, request, precedent)
            except RunyardError:
                # What was accepted once stays accepted, whatever has changed since.
                if (key := keys["request_key"]) and (row := await self._repeats.run_of(key)):
                    return await self._repeat(caller, row, keys, tokens)
                raise
            if precedent:
                follow(spec, precedent, caller)
            run = _new_run(caller, request, spec, of, trigger)
            # The caller may leave at any moment, but a run that is stored as ours must be started.
            return await self._lifecycle.shielded(self._store(caller, run, spec, keys, tokens, restored))

    async def _join(self, caller: Caller, request: CreateRunRequest, keys: dict[str, str | None]) -> Record | None:
        """The run that a request belongs to. If there is none, this fills in its keys and its conversation."""
        exchange, digest = Exchange(caller, request), _digest(request)
        last = await exchange.last_with(self._database, digest)
        # The digest covers the request id, so a request that has one is its run's at any time.
        if last and (request.request_id or joins(request, last)):
            return last
        if not request.conversation_id and (earlier := await exchange.continued(self._database)):
            if earlier.ended_at is None or (exchange.awaits(earlier) and not last and joins(request, earlier)):
                return earlier
            request.conversation_id = earlier.conversation_id
        # Copies that arrive together follow the same last run, so they share a key and make one run.
        request_key = keys["request_key"] or derived_id("req", exchange.key, digest, last.id if last else "")
        keys.update(request_key=request_key, request_hash=digest, exchange=exchange.key)
        return None

    async def _check_rate(self, caller: Caller) -> None:
        limit = self._limits.runs_per_second_per_user
        if wait := await self._bus.take(derived_id("runs", caller.tenant, caller.user), limit, 1):
            message = f"more than {limit} new runs a second (limits.runs_per_second_per_user); retry in {wait:.3f} s"
            raise ResourceExhausted("RATE_LIMITED", message, retry_after=max(wait, 0.001))

    async def _store(
        self,
        caller: Caller,
        run: Run,
        spec: RunSpec,
        keys: dict[str, str | None],
        tokens: dict[str, str],
        restored: bool,
    ) -> Run:
        scheduler, sender, attached = self._scheduler, _sender(caller), attachments_of(spec)
        spec, packed = await offload(set_apart, spec, attached) if attached else (spec, payloads.pack(spec))
        values: dict[str, Any] = {"id": run.id, "agent": run.agent, "conversation_id": run.conversation_id}
        values |= sender._asdict()
        values |= keys | brief_columns(run) | {"restored_at": time.time() if restored else None}
        values["copied_from"] = spec.apart.user or None
        queued = {"state": RUN_STATE_QUEUED, "owner": None, "epoch": 0, "due_in": 0}
        claimed = {"state": RUN_STATE_RUNNING, "owner": scheduler.leases.instance, "epoch": 1, "due_in": None}

        def insert(connection: Connection) -> tuple[Record, str | None]:
            while True:
                last_turn, behind = (
                    connection.execute(_PLACE_IN_LINE, values).one() if spec.request.conversation_id else (0, None)
                )
                place = (claimed if room and not behind else queued) | {"turn": (last_turn or 0) + 1}
                if row := connection.execute(_INSERT, values | place).first():
                    if behind and scheduler.one_off:
                        message = f"run {behind} in this conversation is unfinished; watch, decide or cancel it first"
                        raise FailedPrecondition("CONVERSATION_BUSY", message)
                    connection.execute(_INSERT_SPEC, {"run_id": run.id, "sequence": 0, "batch": packed.data})
                    payloads.keep(connection, (caller.tenant, caller.user), run.id, packed)
                    if spec.apart.purpose:
                        action = "run.test" if run.purpose == RUN_PURPOSE_TEST else "run.replay"
                        live = not spec.request.options.hold_writes
                        audit(connection, caller, action, run.id, of=run.replay_of, user=spec.apart.user, live=live)
                    self._sign_ins.tokens.keep(connection, run.id, tokens)
                    return row, behind
                # Either the request id is taken, or another run has just taken this turn.
                if row := connection.execute(_BY_REQUEST, keys).first():
                    return row, None

        with scheduler.reserve(sender) as room:
            row, behind = await self._database.transact(insert)
        if row.id != run.id:
            return await self._repeat(caller, row, keys, tokens)
        scheduler.adopt(run.id)
        if row.state == RUN_STATE_RUNNING:
            scheduler.work_on(row, spec)
        elif behind:
            scheduler.admission.hold_behind(sender)
        else:
            await scheduler.offer(run.id, sender, under_way=False)
        run.state, run.waiting_behind = row.state, behind or ""
        return run

    async def _repeat(self, caller: Caller, row: Record, keys: dict[str, str | None], tokens: dict[str, str]) -> Run:
        if row.request_hash != keys["request_hash"]:
            raise AlreadyExists(
                "REQUEST_ID_REUSED", f"this request_id already started {row.id}, with a different request"
            )
        return await self._rejoin(caller, row, tokens)

    async def _rejoin(self, caller: Caller, row: Record, tokens: dict[str, str]) -> Run:
        self._scheduler.adopt(row.id)
        if tokens:
            await self._sign_ins.renew(caller, row.id, tokens)
            row = await self._queries.find(caller, row.id)
        return await self._queries.whole(caller, row)

    async def replay(self, caller: Caller, request: ReplayRunRequest) -> Run:
        row = await self._queries.find(caller, request.id)
        precedent = await precedent_of(self._database, row, RUN_PURPOSE_REPLAY, with_tools=not request.live_tools)
        again = precedent.request
        again.request_id, again.options.hold_writes = request.request_id, not request.live_tools
        if request.agent:
            again.agent = request.agent
            precedent.ClearField("agents")
        return await self.accept(caller, again, precedent)

    async def check_steerable(self, row: Record) -> None:
        spec = await read_spec(self._database, row)
        self._pinner.check_steerable(spec.agents[spec.root])

    async def is_unfinished(self, run_id: str) -> bool:
        unfinished = select(runs.c.id).where(runs.c.id == run_id, runs.c.ended_at.is_(None))
        return await self._database.fetch_one(unfinished) is not None
