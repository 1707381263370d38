"""Recognises the requests of clients that have no request ids and keep the conversation themselves."""

import hashlib
import re
import time
from collections.abc import Sequence

from sqlalchemy import bindparam, select

from runyard.kit import payloads
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.tables import BRIEF_LENGTH, run_messages, runs
from runyard.orchestrator.engine.waits import owner_of
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Attachment, Message

RETRY_SECONDS = 600
# How many of the user's last messages may have started no run, having only rejoined one.
MAX_REJOINS = 50
MAX_CANDIDATES = 20

_NEWEST = select(runs).order_by(runs.c.id.desc())
_SAME_BODY = _NEWEST.where(runs.c.exchange == bindparam("key"), runs.c.request_hash == bindparam("digest")).limit(1)
_IN_EXCHANGE = _NEWEST.where(runs.c.exchange == bindparam("key")).limit(MAX_CANDIDATES)
_KNOWN = select(runs.c.exchange).where(runs.c.exchange.in_(bindparam("keys", expanding=True))).distinct()
_SENT = select(run_messages.c.data).where(run_messages.c.run_id == bindparam("run"), run_messages.c.answers.is_(None))


def _letters(text: str) -> str:
    """Clients trim, rewrap and decorate what they were sent."""
    return re.sub(r"\W", "", text)


def _next_key(key: str, text: str, attachments: Sequence[Attachment]) -> str:
    return derived_id("ex", key, text.strip(), *(hashlib.sha256(each.data).hexdigest() for each in attachments))


class Exchange:
    """A chat is known by its owner, its agent and what the user has said so far. The rest is in the client's words."""

    def __init__(self, caller: Caller, request: pb.CreateRunRequest) -> None:
        owner = caller.tenant, caller.user, request.joining_scope
        self.key = derived_id("ex", *owner, request.agent, request.conversation_id)
        # For the exchange up to each of the user's earlier messages: what the client says that it was told next.
        self._answers: dict[str, str] = {}
        # And what the user said next.
        self._next_said: dict[str, str] = {}
        self._input, self._has_steered = request.input.strip(), False
        for message in request.history:
            self._follow(message)
        self._next_said[self.key] = self._input
        if request.input or request.attachments:
            self.key = _next_key(self.key, request.input, request.attachments)

    def _follow(self, message: Message) -> None:
        text = "".join(part.text for part in message.parts)
        if message.speaker == SPEAKER_USER:
            self._next_said[self.key] = text.strip()
            self.key = _next_key(self.key, text, [part.attachment for part in message.parts if part.attachment.data])
            self._answers[self.key] = ""
        elif message.speaker == SPEAKER_ASSISTANT and self._answers:
            self._answers[self.key] += text

    def awaits(self, run: Record) -> bool:
        """Whether an earlier try at this request may have rejoined the run that it `continued`, and made none.

        It has if the run was sent its message. If the client last heard that the run waits, there is no trace.
        """
        return self._has_steered or run.id in next(reversed(self._answers.values()), "")

    async def last_with(self, database: Database, digest: str) -> Record | None:
        return await database.fetch_one(_SAME_BODY, {"key": self.key, "digest": digest})

    async def continued(self, database: Database) -> Record | None:
        """The latest run that the history tells of."""
        keys = list(self._answers)[-MAX_REJOINS:]
        known = {row.exchange for row in await database.fetch(_KNOWN, {"keys": keys})} if keys else set()
        for key in (key for key in reversed(keys) if key in known):
            candidates = await database.fetch(_IN_EXCHANGE, {"key": key})
            # A run that was steered gave another answer than the one that it began, so its messages tell it apart.
            for row in (each for each in candidates if each.messages):
                if self._next_said[key] in (sent := await _messages_to(database, row)):
                    self._has_steered = self._input in sent
                    return row
            if told := _told_of(candidates, self._answers[key]):
                return told
        return None


async def _messages_to(database: Database, run: Record) -> set[str]:
    rows = await database.fetch(_SENT, {"run": run.id})
    sent = await payloads.unpack(database, owner_of(run), pb.RunSteered, [row.data for row in rows])
    return {message.input.strip() for message in sent}


def _told_of(candidates: Sequence[Record], answer: str) -> Record | None:
    """Two chats may open alike. The answer tells them apart, unless the client never got the whole of one."""
    letters, unsure = _letters(answer), []
    for row in candidates:
        output = _letters(pb.Run.FromString(row.brief).output[:BRIEF_LENGTH])
        if row.id in answer:
            return row
        if row.state != pb.RUN_STATE_SUCCEEDED or letters in output or output in letters:
            unsure.append((not (output and output in letters), row))
    return min(unsure, key=lambda each: each[0])[1] if unsure else None


def joins(request: pb.CreateRunRequest, last: Record) -> bool:
    """Whether a request belongs to the last run that had the same body."""
    is_retry = request.joining == pb.JOINING_RETRY
    return last.ended_at is None or (is_retry and time.time() < last.ended_at + RETRY_SECONDS)
