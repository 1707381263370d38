"""The routes under /v1."""

import re
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from runyard.ext.text import dump_json
from runyard.gateway import bodies, errors
from runyard.gateway.protocols import agents, sse
from runyard.gateway.protocols.inputs import invalid, validated
from runyard.gateway.protocols.openai.chat import Completion
from runyard.gateway.protocols.openai.opening import Opening
from runyard.gateway.protocols.openai.reply import RunFailure
from runyard.gateway.protocols.openai.requests import ChatRequest, ResponsesRequest
from runyard.gateway.protocols.openai.responses import ResponseBuilder
from runyard.gateway.protocols.transcript import Transcript
from runyard.gateway.racing import while_connected
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import RunyardError
from runyard.v1.agents_pb2 import AgentEntry
from runyard.v1.run_pb2 import CreateRunRequest

A = TypeVar("A", ChatRequest, ResponsesRequest)
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Clients act on these codes.
_CODES = {"AGENT_NOT_FOUND": "model_not_found", "QUOTA_EXCEEDED": "insufficient_quota"}
# The orchestrator names the fields of its own request.
_PARAMS = {
    "agent": "model",
    "labels": "metadata",
    "caller_tools": "tools",
    "options.output_schema_json": "response_format",
}


def routes(upstream: Upstream) -> list[Route]:
    return [
        Route("/v1/chat/completions", partial(_complete, upstream), methods=["POST"]),
        Route("/v1/responses", partial(_respond, upstream), methods=["POST"]),
        Route("/v1/responses/resp_{key}", partial(_retrieve, upstream)),
        Route("/v1/responses/resp_{key}/cancel", partial(_cancel, upstream), methods=["POST"]),
        Route("/v1/models", partial(_models, upstream)),
        Route("/v1/models/{name}", partial(_one_model, upstream)),
    ]


def _status(error: RunyardError) -> int:
    return error.status if isinstance(error, RunFailure) else errors.status_of(error)


def _error(error: RunyardError) -> dict[str, Any]:
    status, failure = _status(error), errors.failure_of(error)
    field = next(iter(failure.fields or ()), None)
    return {
        "message": failure.message,
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": field and _PARAMS.get(field.partition("[")[0], field),
        "code": _CODES.get(error.reason, error.reason.lower()),
    }


def refusal(error: RunyardError) -> Response:
    status = _status(error)
    worth_retrying = not isinstance(error, RunFailure) and (status == 429 or status >= 500)
    headers = errors.retry_headers(error) | {"x-should-retry": str(worth_retrying).lower()}
    return JSONResponse({"error": _error(error)}, status, headers)


async def _read(upstream: Upstream, http: Request, kind: type[A]) -> tuple[A, Transcript, CreateRunRequest]:
    def convert(values: dict[str, Any]) -> tuple[A, Transcript, CreateRunRequest]:
        asked: A = validated(kind, values)
        transcript, request = asked.read()
        return asked, transcript, request

    return await bodies.read_json(http, upstream, convert, uploads=True)


async def _complete(upstream: Upstream, http: Request) -> Response:
    asked, transcript, request = await _read(upstream, http, ChatRequest)
    completion = Completion(await Opening(upstream, http).from_history(asked, transcript, request), asked)
    if asked.stream:
        return sse.EventStream(
            upstream, completion.frames(), lambda error: sse.frame(dump_json({"error": _error(error)}))
        )
    return JSONResponse(await while_connected(http.receive, completion.whole()))


async def _respond(upstream: Upstream, http: Request) -> Response:
    asked, transcript, request = await _read(upstream, http, ResponsesRequest)
    if asked.previous_response_id:
        reply = await Opening(upstream, http).after(asked.previous_response_id, asked, transcript, request)
    else:
        reply = await Opening(upstream, http).from_history(asked, transcript, request)
    reply.background = asked.background
    builder = ResponseBuilder(reply, asked)
    if asked.stream:
        return _stream(upstream, builder)
    if asked.background:
        return JSONResponse(builder.response())
    response = await while_connected(http.receive, builder.whole(reply.live()))
    if reply.failure:
        raise reply.failure
    return JSONResponse(response)


def _stream(upstream: Upstream, builder: ResponseBuilder) -> Response:
    return sse.EventStream(upstream, builder.frames(), lambda error: builder.error_frame(_error(error)))


def _id(http: Request) -> str:
    return f"resp_{http.path_params['key']}"


async def _retrieve(upstream: Upstream, http: Request) -> Response:
    reply, after = await Opening(upstream, http).by_id(_id(http)), http.query_params.get("starting_after")
    if http.query_params.get("stream", "").lower() != "true":
        return JSONResponse(await ResponseBuilder(reply).whole(reply.so_far()))
    if after is not None and not re.fullmatch("[0-9]{1,18}", after):
        raise invalid("starting_after", "not a sequence number")
    if not reply.background:
        raise invalid("stream", "only a response that was made with `background` can be streamed again")
    return _stream(upstream, ResponseBuilder(reply, after=int(after or -1)))


async def _cancel(upstream: Upstream, http: Request) -> Response:
    await Opening(upstream, http).cancel(_id(http))
    return await _retrieve(upstream, http)


def _model(entry: AgentEntry) -> dict[str, Any]:
    about = {"created": entry.update_time.seconds, "description": entry.published.description}
    return {"id": entry.name, "object": "model", "owned_by": "runyard", **about}


async def _models(upstream: Upstream, http: Request) -> Response:
    entries = await agents.list_agents(upstream, http.headers)
    return JSONResponse({"object": "list", "data": [_model(entry) for entry in entries]})


async def _one_model(upstream: Upstream, http: Request) -> Response:
    return JSONResponse(_model(await agents.get_agent(upstream, http.headers, http.path_params["name"])))
