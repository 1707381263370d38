"""Finds the run that a request belongs to, and gives it what the request brings."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from starlette.requests import Request

from runyard.client.view import wait_of
from runyard.ext.text import dump_json, parse_json
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import notices
from runyard.gateway.protocols.inputs import invalid, unsupported
from runyard.gateway.protocols.openai.reply import Reply, digits
from runyard.gateway.protocols.openai.requests import Asked
from runyard.gateway.protocols.transcript import Transcript, text_of
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import FailedPrecondition, InvalidArgument, NotFound
from runyard.kit.ids import derived_id
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, WAIT_KIND_QUESTION, WAIT_KIND_SIGN_IN

_WAIT_ID = re.compile(r"wait_[0-9a-f]{26}")
_LINK = re.compile(r"(run_[0-9a-f]{26})\?wait=([a-z]+_[0-9a-f]{26})")
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{26})([bf])([0-9a-f]{26})?")


def response_id(reply: Reply) -> str:
    """It holds all that any replica needs to tell the response again."""
    return f"resp_{digits(reply.run.id)}{'b' if reply.background else 'f'}{''.join(reply.seen[:1])}"


def _typed(question: pb.Wait, text: str) -> Any:
    """What a person's message means, to a question that may want one of some options or a value."""
    options = notices.options_of(question)
    for option in sorted(options, key=lambda option: option != text):
        if option.casefold() in (text.casefold(), text.casefold().rstrip(".!")):
            return option
    if not options and parse_json(question.schema_json or "{}").get("type") != "string":
        with suppress(ValueError):
            return parse_json(text)
    return text


class Opening:
    def __init__(self, upstream: Upstream, http: Request) -> None:
        self._link, self._headers = HttpLink(upstream, http.headers), http.headers
        self._base_url = notices.public_url(upstream, http)

    def _reply(self, run: pb.Run, seen: Collection[str] = ()) -> Reply:
        return Reply(self._link, self._base_url, run, seen)

    async def by_id(self, id: str) -> Reply:
        if not (match := _RESPONSE_ID.fullmatch(id)):
            raise NotFound("RESPONSE_NOT_FOUND", f"no response {id[:100]!r}")
        reply = self._reply(await self._link.get(f"run_{match[1]}"), [match[3]] if match[3] else [])
        reply.background = match[2] == "b"
        return reply

    async def cancel(self, id: str) -> None:
        await self._link.call("CancelRun", api.CancelRunRequest(id=(await self.by_id(id)).run.id))

    async def from_history(self, asked: Asked, transcript: Transcript, request: pb.CreateRunRequest) -> Reply:
        run_id, wait_id = (_LINK.findall(transcript.last_told) or [("", "")])[-1]
        if transcript.results:
            reply = await self._give_results(transcript, request)
        else:
            wait = await self._find_wait(run_id, wait_id) if _WAIT_ID.fullmatch(wait_id) else None
            reply = await self._answer(wait, request) if wait and wait.kind == WAIT_KIND_QUESTION else None
        reply = reply or await self._create(asked, request)
        if reply.run.id == run_id and not reply.seen:
            unheard, reply = reply.unheard, self._reply(reply.run, [wait_id])
            reply.unheard = unheard
        elif reply.unheard:
            reply = await self._interrupt(reply, asked, request)
        return reply

    async def _interrupt(self, joined: Reply, asked: Asked, request: pb.CreateRunRequest) -> Reply:
        """For a message from a user who did not stay for the answer to their last one, whose run goes on."""
        run = joined.run
        # Text neither decides an approval nor closes it, and beside a sign-in it may be a token.
        if request.attachments or any(wait.kind in (WAIT_KIND_APPROVAL, WAIT_KIND_SIGN_IN) for wait in run.waits):
            return joined
        key = derived_id("message", str(len(request.history)), request.input)
        try:
            await self._link.call("SteerRun", api.SteerRunRequest(id=run.id, input=request.input, request_id=key))
        except FailedPrecondition as error:
            if error.reason != "RUN_ENDED":
                return joined
            await self._link.wait(run)
            return await self._create(asked, request)
        return self._reply(run, [wait.id for wait in run.waits])

    async def after(
        self, previous_id: str, asked: Asked, transcript: Transcript, request: pb.CreateRunRequest
    ) -> Reply:
        previous = await self.by_id(previous_id)
        async for _ in previous.so_far():
            pass
        run, reply = previous.run, None
        # The stored conversation stands in for a history, so all that is new is one input.
        request.input = text_of(transcript.news)
        request.ClearField("history")
        request.ClearField("attachments")
        request.attachments.extend(part.attachment for part in transcript.news if part.HasField("attachment"))
        if results := [result.call_id for result in transcript.results]:
            if unknown := set(results) - {call.id for call in previous.calls}:
                raise invalid("input", f"the previous response made no call {min(unknown)!r}")
            if not (reply := await self._give_results(transcript, request)) and not request.input:
                return self._reply(run, results)
        elif transcript.last_told:
            raise unsupported("input", "beside previous_response_id, send only the user's messages and tools' outputs")
        elif previous.question:
            reply = await self._answer(previous.question, request)
        if not reply and run.state == pb.RUN_STATE_WAITING and previous.waits:
            reply = self._reply(run, [wait.id for wait in previous.waits])
            reply.unheard = bool(request.input or request.attachments)
        request.conversation_id = run.conversation_id
        return reply or await self._create(asked, request)

    async def _create(self, asked: Asked, request: pb.CreateRunRequest) -> Reply:
        is_retry = self._headers.get("x-stainless-retry-count", "0") != "0"
        request.joining = pb.JOINING_RETRY if is_retry else pb.JOINING_UNFINISHED
        request.request_id = self._headers.get("idempotency-key", "")
        request.joining_scope = derived_id("user", asked.user, asked.safety_identifier)
        reply = self._reply(await self._link.create(request))
        reply.must_call, reply.unheard = asked.must_call, request.input not in ("", reply.run.input)
        return reply

    async def _find_wait(self, run_id: str, wait_id: str) -> pb.Wait | None:
        """Closed ones too, since the request that answered it may be coming again."""
        with suppress(NotFound):
            export = await self._link.log(run_id)
            return next((wait for wait in map(wait_of, export.events) if wait and wait.id == wait_id), None)
        return None

    async def _close(self, wait_id: str, answer: Any) -> pb.Wait | None:
        """None if something else has closed it. The same answer may be given any number of times."""
        with suppress(NotFound, FailedPrecondition):
            asked = api.AnswerWaitRequest(id=wait_id, answer_json=dump_json(answer), request_id=wait_id)
            wait: pb.Wait = await self._link.call("AnswerWait", asked)
            return wait
        return None

    async def _answer(self, question: pb.Wait, request: pb.CreateRunRequest) -> Reply | None:
        remark = ""
        try:
            if request.attachments or not request.input.strip():
                remark = "Please answer in words alone.\n\n"
            elif not await self._close(question.id, _typed(question, request.input.strip())):
                return None
        except InvalidArgument as error:
            remark = f"That was not taken: {error.message}\n\n"
        run = await self._link.get(question.run_id)
        if remark and question.id not in {wait.id for wait in run.waits}:
            return None
        reply = self._reply(run, [question.id])
        reply.remark = remark
        return reply

    async def _give_results(self, transcript: Transcript, request: pb.CreateRunRequest) -> Reply | None:
        """None if no run waits for them, or if a message beside them came too late for it."""
        ours = [result for result in transcript.results if _WAIT_ID.fullmatch(result.call_id)]
        if ours and request.attachments:
            raise unsupported("messages", "a run that is under way takes no files; send them after its answer")
        closed = [wait for result in ours if (wait := await self._close(result.call_id, result.result))]
        if not closed:
            return None
        if said := text_of(transcript.news).strip():
            key = derived_id("after", closed[0].id, said)
            try:
                await self._link.call("SteerRun", api.SteerRunRequest(id=closed[0].run_id, input=said, request_id=key))
            except FailedPrecondition as error:
                if error.reason == "RUN_ENDED":
                    return None
                raise
        return self._reply(await self._link.get(closed[0].run_id), [wait.id for wait in closed])
