"""POST /agui/NAME. Each of the user's messages starts one run, however often it is sent."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

from ag_ui import core as ui
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from runyard.ext.text import dump_json
from runyard.gateway import bodies
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import notices, sse
from runyard.gateway.protocols.agui.events import Projection
from runyard.gateway.protocols.inputs import encoded_part, invalid, unsupported, validated
from runyard.gateway.protocols.transcript import Transcript, caller_tool, text_of
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import AlreadyExists, FailedPrecondition
from runyard.kit.ids import derived_id
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, WAIT_KIND_CALLER_TOOL, Part


def routes(upstream: Upstream) -> list[Route]:
    return [Route("/agui/{name}", partial(_run, upstream), methods=["POST"])]


def _parts(content: Any, field: str) -> list[Part]:
    if not isinstance(content, list):
        return [Part(text=content or "")]
    parts = []
    for at, piece in enumerate(content):
        if piece.type == "text":
            parts.append(Part(text=piece.text))
        elif piece.source.type == "file":
            raise unsupported(f"{field}.{at}.source", "Runyard keeps no files; send the content")
        else:
            parts.append(encoded_part(f"{field}.{at}.source", piece.source.value, piece.source.mime_type or ""))
    return parts


def _read(agent: str, values: dict[str, Any]) -> tuple[ui.RunAgentInput, pb.CreateRunRequest, dict[str, pb.Wait]]:
    """Also the request that the user's last message makes, and the results of tools by call."""
    given, transcript, results = validated(ui.RunAgentInput, values), Transcript(), {}
    last = max((at for at, message in enumerate(given.messages) if message.role == "user"), default=-1)
    for at, message in enumerate(given.messages):
        if isinstance(message, ui.ToolMessage):
            text = message.error or text_of(_parts(message.content, f"messages.{at}.content"))
            results[message.tool_call_id] = pb.Wait(answer_json=dump_json(text), is_error=bool(message.error))
            if at < last:
                transcript.add_result(message.tool_call_id, text, bool(message.error))
        elif message.role in ("system", "developer") or (at <= last and message.role in ("user", "assistant")):
            transcript.add(message.role, _parts(message.content, f"messages.{at}.content"))
            for call in (message.tool_calls or []) if isinstance(message, ui.AssistantMessage) else []:
                transcript.add_call(call.id, call.function.name, call.function.arguments)
    transcript.instructions += [f"{each.description}:\n{each.value}" for each in given.context or []]
    transcript.instructions += [f"The application's state:\n{dump_json(given.state)}"] if given.state else []
    request = transcript.request()
    request.agent, request.conversation_id = agent, given.thread_id
    request.caller_tools.extend(caller_tool(tool.name, tool.description, tool.parameters) for tool in given.tools or [])
    # A call that the user has moved on from has a result in the history, if only one that says that there is none.
    for result in (part.tool_result for message in request.history for part in message.parts):
        if result.call_id:
            results.setdefault(result.call_id, pb.Wait(answer_json=dump_json(result.result), is_error=True))
    if last >= 0:
        request.request_id = derived_id("agui", agent, given.thread_id, given.messages[last].id, request.input)
    if not given.thread_id:
        raise invalid("threadId", "it is empty")
    return given, request, results


async def _run(upstream: Upstream, http: Request) -> Response:
    given, request, results = await bodies.read_json(
        http, upstream, partial(_read, http.path_params["name"]), uploads=True
    )
    link, resume = HttpLink(upstream, http.headers), {entry.interrupt_id: entry for entry in given.resume or []}
    runs: dict[str, tuple[pb.Run, int]] = {}
    if resume or results:
        current, rests = await _current(link, given.thread_id)
        if unknown := resume.keys() - rests.keys():
            raise invalid("resume", f"this thread's run has no interrupt {min(unknown)!r}")
        # Results that came before the user's last message are history, unless the run still waits for them.
        old = {part.tool_result.call_id for message in request.history for part in message.parts}
        old -= {wait.id for wait in current.waits}
        if answered := rests.keys() & (resume.keys() | (results.keys() - old)):
            await _answer(link, current, resume, results)
            runs[current.id] = current, max(rests[wait_id] for wait_id in answered)
    # A client that resumes need not send its messages again.
    if request.request_id or not runs:
        run = await _create(link, request)
        runs.setdefault(run.id, (run, 0))
    projection = Projection(link, given, notices.public_url(upstream, http))
    return sse.EventStream(upstream, projection.frames(list(runs.values())), projection.error_frame)


async def _current(link: HttpLink, thread: str) -> tuple[pb.Run, dict[str, int]]:
    """The thread's run, and where in its log it first rested on each wait: the client has seen what came before."""
    listed = await link.call("ListRuns", api.ListRunsRequest(conversation_id=thread, page_size=1))
    if not listed.runs:
        return pb.Run(), {}
    head = await link.head_of_queue(await link.get(listed.runs[0].id))
    export = await link.log(head.id)
    rests = {wait_id: event.sequence for event in reversed(export.events) for wait_id in event.run_waiting.wait_ids}
    return export.run, rests


async def _create(link: HttpLink, request: pb.CreateRunRequest) -> pb.Run:
    try:
        return await link.create(request)
    except AlreadyExists as error:
        # The front end's tools, context or state have changed since the message started its run.
        if not (started := re.search(r"run_[0-9a-f]+", error.message)):
            raise
        return await link.get(started[0])


async def _answer(link: HttpLink, run: pb.Run, resume: dict[str, ui.ResumeEntry], results: dict[str, pb.Wait]) -> None:
    """A wait that has closed meanwhile keeps its first answer."""
    answers: list[tuple[str, api.AnswerWaitRequest | api.DecideApprovalRequest]] = []
    for wait in run.waits:
        if wait.kind == WAIT_KIND_CALLER_TOOL and (result := results.get(wait.id)):
            asked = api.AnswerWaitRequest(id=wait.id, answer_json=result.answer_json, is_error=result.is_error)
            answers.append(("AnswerWait", asked))
        elif (entry := resume.get(wait.id)) and wait.kind == WAIT_KIND_APPROVAL:
            answers.append(("DecideApproval", _decision(entry)))
        elif entry:
            declined = entry.status == "cancelled"
            asked = api.AnswerWaitRequest(id=wait.id, answer_json=dump_json(entry.payload), is_error=declined)
            answers.append(("AnswerWait", asked))
    for method, answer in answers:
        with suppress(FailedPrecondition):
            await link.call(method, answer)


def _decision(entry: ui.ResumeEntry) -> api.DecideApprovalRequest:
    payload = entry.payload if isinstance(entry.payload, dict) else {"approved": entry.payload}
    approved = entry.status == "resolved" and payload.get("approved")
    if not isinstance(approved, bool):
        raise invalid("resume", f'the payload for {entry.interrupt_id} must be {{"approved": true}} or false')
    edited = payload.get("editedArgs")
    return api.DecideApprovalRequest(
        id=entry.interrupt_id,
        decision=pb.DECISION_APPROVE if approved else pb.DECISION_SKIP,
        arguments_json=dump_json(edited) if approved and edited is not None else "",
        note=str(payload.get("note") or ""),
    )
