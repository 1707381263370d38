"""What callers give to an unfinished run: answers to its waits, events and messages."""

import time
from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection, func, select, update

from runyard.ext.text import dump_json
from runyard.kit import payloads
from runyard.kit.audit import audit
from runyard.kit.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id, new_id
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings.core import Limits
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine import leases, waits
from runyard.orchestrator.engine.fairness import Sender
from runyard.orchestrator.engine.log import Rider
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.engine.tables import run_messages, runs
from runyard.orchestrator.engine.tables import waits as wait_rows
from runyard.orchestrator.steps.tokens import RunTokens
from runyard.orchestrator.steps.waits import KINDS
from runyard.orchestrator.steps.waits.kind import parsed
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, WAIT_KIND_EVENT


class Answers:
    def __init__(
        self, database: Database, peers: Peers, limits: Limits, scheduler: Scheduler, tokens: RunTokens
    ) -> None:
        self._tokens = tokens
        self._database, self._peers, self._limits, self._scheduler = database, peers, limits, scheduler

    async def find(self, caller: Caller, wait_id: str) -> tuple[Record, pb.Wait] | None:
        """To anyone who may not answer it, a wait does not exist."""
        query = select(wait_rows).where(wait_rows.c.id == wait_id, wait_rows.c.tenant == caller.tenant)
        if (row := await self._database.fetch_one(query)) is None or not KINDS[row.kind].may_answer(row, caller):
            return None
        return row, (await waits.read(self._database, [row]))[0]

    async def close(
        self,
        caller: Caller,
        row: Record,
        answer: pb.Wait,
        request_id: str,
        verb: str,
        rider: Rider | None = None,
        /,
        **details: str,
    ) -> tuple[pb.Wait, bool]:
        """Answers a wait unless it has closed or expired. Gives it, and whether this request closed it."""
        this, answer.answered_by = wait_rows.c.id == row.id, caller.user

        def work(connection: Connection) -> tuple[Record, bool]:
            run = waits.lock_run(connection, row.run_id)
            if run is None:
                raise NotFound("RUN_NOT_FOUND", f"no run {row.run_id!r}")
            if not (now := connection.execute(select(wait_rows).where(this)).one()).ending:
                if run.cancelled_by is not None:
                    raise FailedPrecondition("RUN_CANCELLED", "the run has been cancelled")
                if now.expires_at is not None and now.expires_at <= time.time():
                    return now, False
                data = waits.stored(connection, run, answer)
                [now] = waits.close(connection, this, pb.WAIT_END_ANSWERED, data, request_id)
                if rider:
                    rider(connection)
                leases.signal(connection, run.id)
                audit(connection, caller, waits.action(row.kind, verb), row.id, run=run.id, **details)
                return now, True
            return now, bool(request_id) and (now.request_id, now.answer) == (request_id, payloads.pack(answer).data)

        closed, ours = await self._database.transact(work)
        await self._scheduler.wake(row.run_id, Sender.of(row))
        return (await waits.read(self._database, [closed]))[0], ours

    async def answer(self, caller: Caller, request: api.AnswerWaitRequest) -> pb.Wait:
        if (found := await self.find(caller, request.id)) is None:
            raise NotFound("WAIT_NOT_FOUND", f"no wait {request.id!r}")
        row, wait = found
        if row.kind == WAIT_KIND_APPROVAL:
            raise FailedPrecondition("IS_AN_APPROVAL", "this wait is an approval, which takes DecideApproval")
        ours = False
        if not wait.end or (request.request_id and request.request_id == row.request_id):
            answer = await KINDS[row.kind].accept(wait, request, caller, self._limits, self._peers)
            keep = partial(
                self._tokens.keep, run_id=row.run_id, tokens=KINDS[row.kind].tokens_in(wait, request, self._limits)
            )
            wait, ours = await self.close(caller, row, answer, request.request_id, "answer", keep, name=wait.name)
        if not ours:
            how = f"{wait.answered_by} has answered it" if wait.answered_by else wait.note or "It has expired."
            raise FailedPrecondition("WAIT_CLOSED", f"this wait is closed: {how}")
        return wait

    async def send_event(self, caller: Caller, run: Record, request: api.SendEventRequest) -> None:
        data = dump_json(parsed("data_json", request.data_json or "null", self._limits))
        row = wait_rows.c
        named = select(row.id).where(row.run_id == run.id, row.kind == WAIT_KIND_EVENT, row.name == request.name)

        def deliver(connection: Connection, answer: bytes) -> bool:
            in_time = named.where(waits.OPEN, row.expires_at > time.time()).order_by(row.id).limit(1)
            if wait_id := connection.scalar(in_time):
                waits.close(connection, row.id == wait_id, pb.WAIT_END_ANSWERED, answer)
                leases.signal(connection, run.id)
            audit(connection, caller, "event.send", run.id, name=request.name)
            return wait_id is not None

        answer = pb.Wait(answer_json=data, answered_by=caller.user)
        message_id = _message_id(run, caller, "event", request.request_id)
        await self._send(run, message_id, answer, deliver, WAIT_KIND_EVENT, request.name)

    async def steer(self, caller: Caller, run: Record, request: api.SteerRunRequest) -> None:
        if not request.input.strip():
            raise InvalidArgument("BAD_INPUT", "input is empty", fields={"input": "is empty"})
        if len(request.input.encode()) > self._limits.input_bytes:
            problem = f"input is over {self._limits.input_bytes} bytes (limits.input_bytes)"
            raise InvalidArgument("INPUT_TOO_LARGE", problem, fields={"input": problem})

        def deliver(connection: Connection, _: bytes) -> bool:
            leases.signal(connection, run.id)
            audit(connection, caller, "run.steer", run.id)
            return False

        message_id = _message_id(run, caller, "message", request.request_id)
        await self._send(run, message_id, pb.RunSteered(id=message_id, input=request.input, user=caller.actor), deliver)

    async def _send(
        self,
        run: Record,
        message_id: str,
        message: pb.Wait | pb.RunSteered,
        deliver: Callable[[Connection, bytes], bool],
        answers: int | None = None,
        name: str = "",
    ) -> None:
        """Keeps a message once. `deliver` says whether something has taken it straight away."""
        kept, most = run_messages.c, self._limits.unheard_messages

        def work(connection: Connection) -> None:
            now = waits.lock_run(connection, run.id)
            if earlier := connection.execute(select(kept.name, kept.data).where(kept.id == message_id)).first():
                if (earlier.name, earlier.data) != (name, payloads.pack(message).data):
                    raise AlreadyExists("REQUEST_ID_REUSED", "this request_id has already sent something else")
                return
            if now is None or now.concluding or now.ended_at is not None or now.cancelled_by is not None:
                raise FailedPrecondition("RUN_ENDED", "the run has ended; start a new one in the same conversation")
            data = waits.stored(connection, run, message)
            unheard = select(func.count()).where(kept.run_id == run.id, ~kept.taken, kept.answers == answers)
            if not (taken := deliver(connection, data)) and connection.execute(unheard).scalar_one() >= most:
                problem = f"the run already holds {most} that it has not taken up (limits.unheard_messages)"
                raise ResourceExhausted("TOO_MANY_UNHEARD", problem)
            values = {"id": message_id, "run_id": run.id, "number": now.messages, "answers": answers, "name": name}
            connection.execute(run_messages.insert(), values | {"data": data, "taken": taken})
            connection.execute(update(runs).where(runs.c.id == run.id).values(messages=now.messages + 1))

        await self._database.transact(work)
        await self._scheduler.wake(run.id, Sender.of(run))


def _message_id(run: Record, caller: Caller, kind: str, request_id: str) -> str:
    return derived_id("msg", run.id, caller.user, kind, request_id) if request_id else new_id("msg")
