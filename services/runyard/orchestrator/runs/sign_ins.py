"""Brings tokens and sign-ins to the runs that wait for them."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import ColumnElement, select

from runyard.kit.errors import FailedPrecondition, NotFound
from runyard.kit.identity import Caller, runyard_in
from runyard.kit.ids import first_id
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine import waits
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.engine.tables import waits as wait_rows
from runyard.orchestrator.runs.answers import Answers
from runyard.orchestrator.steps.tokens import RunTokens, token_in
from runyard.v1 import tool_pb2
from runyard.v1.access_pb2 import ROLE_MEMBER
from runyard.v1.message_pb2 import WAIT_KIND_SIGN_IN
from runyard.v1.orchestrator_pb2 import AnswerWaitRequest
from runyard.v1.run_pb2 import CreateRunRequest, Run, Wait

# A wait is looked at on every recheck while it is young, since its sign-in may have come just before it opened.
YOUNG_SECONDS = 30
# Older ones are missed only by a crash between a sign-in and its wake-up.
RECHECK_ALL_SECONDS = 300
_wait = wait_rows.c
_OPEN = select(wait_rows).where(_wait.kind == WAIT_KIND_SIGN_IN, waits.OPEN)


def _of(caller: Caller) -> ColumnElement[bool]:
    return (_wait.tenant == caller.tenant) & (_wait.user_id == caller.user)


class SignIns:
    def __init__(self, database: Database, peers: Peers, answers: Answers, tokens: RunTokens) -> None:
        self._database, self._peers, self._answers, self.tokens = database, peers, answers, tokens
        self._all_due_at = 0.0

    async def take_tokens(self, caller: Caller, request: CreateRunRequest) -> dict[str, str]:
        """Takes them out of the request, which can then be hashed and stored."""
        given = {name: token_in(token, "credentials") for name, token in request.credentials.items()}
        request.ClearField("credentials")
        if given:
            await self._peers.call(caller, self._peers.tool.CheckTokens, tool_pb2.CheckTokensRequest(tokens=given))
        return given

    async def renew(self, caller: Caller, run_id: str, given: Mapping[str, str]) -> None:
        """For a request that came again, perhaps with fresher tokens."""
        await self._database.transact(lambda connection: self.tokens.keep(connection, run_id, given, only_new=True))
        await self._close_met(caller, await self._database.fetch(_OPEN.where(_wait.run_id == run_id)))

    async def share(self, caller: Caller, name: str, answer: AnswerWaitRequest) -> None:
        """Gives the same answer to the user's other waits for that credential, but for those of replays."""
        others = _OPEN.add_columns(runs.c.brief).join(runs, runs.c.id == _wait.run_id)
        for row in await self._database.fetch(others.where(_of(caller), _wait.name == name)):
            if not Run.FromString(row.brief).replay_of:
                with suppress(FailedPrecondition, NotFound):
                    await self._answers.answer(caller, AnswerWaitRequest(id=row.id, answer_json=answer.answer_json))

    async def finish(self, caller: Caller, request: tool_pb2.FinishSignInRequest) -> tool_pb2.Connection:
        connection = await self._peers.call(caller, self._peers.tool.RedeemSignIn, request)
        await self._close_met(caller, await self._database.fetch(_OPEN.where(_of(caller))))
        return connection

    async def recheck(self) -> None:
        began, by_user = time.time(), dict[Caller, list[Record]]()
        everything = began >= self._all_due_at
        young = _OPEN.where(_wait.id >= first_id("wait", began - YOUNG_SECONDS))
        for row in await self._database.fetch(_OPEN if everything else young):
            for_owner = replace(runyard_in(row.tenant), user=row.user_id, role=ROLE_MEMBER)
            by_user.setdefault(for_owner, []).append(row)
        for user, rows in by_user.items():
            await self._close_met(user, rows)
        if everything:
            self._all_due_at = began + RECHECK_ALL_SECONDS

    async def _close_met(self, user: Caller, rows: Sequence[Record]) -> None:
        """A wait is met by a token that its run has not tried, or by a sign-in since its link was made."""
        found, links = await waits.read(self._database, rows), {}
        if any(wait.url for wait in found):
            listed = await self._peers.call(user, self._peers.tool.ListConnections, tool_pb2.ListConnectionsRequest())
            connected = (each for each in listed.connections if each.state == tool_pb2.CONNECTION_STATE_CONNECTED)
            links = {each.credential: each.url for each in connected}
        for row, wait in zip(rows, found, strict=True):
            untried = any(
                each.credential == row.name and not each.refused for each in await self.tokens.rows(row.run_id)
            )
            if untried or (wait.url and links.get(row.name, wait.url) != wait.url):
                with suppress(FailedPrecondition, NotFound):
                    await self._answers.close(user, row, Wait(), "", "answer", name=row.name)
