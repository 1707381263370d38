"""A2A's two HTTP bindings, JSON-RPC and REST, and the card."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors as a2a_errors
from a2a.utils.constants import A2A_JSON_MEDIA_TYPE, AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.error_handlers import build_error_details, build_rest_error_payload
from a2a.utils.proto_utils import parse_lenient, validate_proto_required_fields
from google.protobuf.json_format import MessageToDict, ParseError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from runyard.ext.text import dump_json
from runyard.gateway import bodies, errors
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import agents, notices, sse
from runyard.gateway.protocols.a2a import tasks
from runyard.gateway.protocols.a2a.operations import Operations, Stream
from runyard.gateway.racing import while_connected
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import NotFound, PermissionDenied, RunyardError
from runyard.kit.ids import derived_id
from runyard.kit.sharing import working_for
from runyard.v1.admin_pb2 import WhoAmIRequest

_PUSH, _NO_PUSH = "/tasks/{id}/pushNotificationConfigs", a2a_errors.PushNotificationNotSupportedError
# Each method's REST route, and its request and operation, or else the error that it gives.
_METHODS: dict[str, tuple[str, str, Any, Any]] = {
    "SendMessage": ("POST", "/message:send", a2a.SendMessageRequest, Operations.send),
    "SendStreamingMessage": ("POST", "/message:stream", a2a.SendMessageRequest, Operations.send_streaming),
    "SubscribeToTask": ("GET POST", "/tasks/{id}:subscribe", a2a.SubscribeToTaskRequest, Operations.subscribe),
    "CancelTask": ("POST", "/tasks/{id}:cancel", a2a.CancelTaskRequest, Operations.cancel),
    "GetTask": ("GET", "/tasks/{id}", a2a.GetTaskRequest, Operations.get),
    "ListTasks": ("GET", "/tasks", a2a.ListTasksRequest, Operations.list_tasks),
    "GetExtendedAgentCard": ("GET", "/extendedAgentCard", None, a2a_errors.UnsupportedOperationError),
    "CreateTaskPushNotificationConfig": ("POST", _PUSH, None, _NO_PUSH),
    "ListTaskPushNotificationConfigs": ("GET", _PUSH, None, _NO_PUSH),
    "GetTaskPushNotificationConfig": ("GET", _PUSH + "/{config}", None, _NO_PUSH),
    "DeleteTaskPushNotificationConfig": ("DELETE", _PUSH + "/{config}", None, _NO_PUSH),
}
_BY_REASON = {"BAD_JSON": a2a_errors.JSONParseError, "WRONG_CONTENT_TYPE": a2a_errors.ContentTypeNotSupportedError}
_BY_CODE = {
    "invalid_argument": a2a_errors.InvalidParamsError,
    "already_exists": a2a_errors.InvalidParamsError,
    "failed_precondition": a2a_errors.UnsupportedOperationError,
}


def _translated(error: RunyardError) -> a2a_errors.A2AError | None:
    """None where A2A has no word for it, as for a bad key or a rate limit. Those keep their HTTP status."""
    failure = errors.failure_of(error)
    kind = _BY_REASON.get(error.reason) or (_BY_CODE.get(failure.code) if errors.status_of(error) < 410 else None)
    return kind(failure.message, {"reason": error.reason}) if kind else None


def _rest_error(error: RunyardError) -> dict[str, Any]:
    info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": error.reason, "domain": "runyard"}
    status = {"code": errors.status_of(error), "status": error.code.name, "message": errors.failure_of(error).message}
    return {"error": status | {"details": [info]}}


def refusal(error: RunyardError) -> Response:
    return JSONResponse(_rest_error(error), errors.status_of(error), errors.retry_headers(error))


class _Exchange:
    """One request. `method` is None for JSON-RPC, which names it in the body."""

    def __init__(self, upstream: Upstream, request: Request, method: str | None) -> None:
        self._upstream, self._request, self._method = upstream, request, method
        self._id: Any = None
        asked_for = A2A_JSON_MEDIA_TYPE in request.headers.get("accept", "") + request.headers.get("content-type", "")
        self._media_type = A2A_JSON_MEDIA_TYPE if method and asked_for else "application/json"

    async def respond(self) -> Response:
        try:
            reply = await self._perform()
        except RunyardError as error:
            if (translated := _translated(error)) is None:
                return JSONResponse(self._failure(error), errors.status_of(error), errors.retry_headers(error))
            return self._refuse(translated)
        except a2a_errors.A2AError as error:
            return self._refuse(error)
        if not isinstance(reply, AsyncGenerator):
            return JSONResponse(self._success(reply), media_type=self._media_type)
        return sse.EventStream(
            self._upstream, self._frames(reply), lambda error: sse.frame(dump_json(self._failure(error)), "error")
        )

    async def _perform(self) -> Any:
        upstream, request = self._upstream, self._request
        caller = await upstream.call("AdminService/WhoAmI", WhoAmIRequest(), request.headers)
        working_for.set((caller.tenant, caller.user))
        method, values = await self._read()
        version = request.headers.get("a2a-version") or request.query_params.get("A2A-Version") or "1.0"
        # Before 1.0, methods had names such as `message/send`.
        if version.partition(".")[0] != "1" or method.startswith(("message/", "tasks/")):
            raise a2a_errors.VersionNotSupportedError("this server speaks A2A 1.0")
        if method not in _METHODS:
            raise a2a_errors.MethodNotFoundError
        _, _, kind, operation = _METHODS[method]
        if kind is None:
            raise operation
        try:
            asked = parse_lenient(values, kind())
        except ParseError as error:
            raise a2a_errors.InvalidParamsError(str(error)[:500]) from None
        validate_proto_required_fields(asked)
        link, base_url = HttpLink(upstream, request.headers), notices.public_url(upstream, request)
        operations = Operations(link, base_url, request.path_params["name"], caller.user)
        return await while_connected(request.receive, operation(operations, asked, values))

    async def _read(self) -> tuple[str, Any]:
        request, settings = self._request, self._upstream.settings
        if data := await bodies.read_body(request, settings.http.max_upload_bytes, "http.max_upload_bytes"):
            bodies.check_content_type(request, "application/json", A2A_JSON_MEDIA_TYPE)
        body: dict[str, Any] = await bodies.from_json(data, settings.limits.json_depth, dict, mend=True)
        if self._method:
            query: dict[str, Any] = dict(request.query_params)
            if query.get("includeArtifacts") in ("true", "false"):
                query["includeArtifacts"] = query["includeArtifacts"] == "true"
            return self._method, query | body | request.path_params
        self._id = body.get("id") if type(body.get("id")) in (str, int) else None
        if body.get("jsonrpc") != "2.0" or not isinstance(body.get("method"), str):
            raise a2a_errors.InvalidRequestError("the body is not a JSON-RPC 2.0 request")
        return body["method"], {} if body.get("params") is None else body["params"]

    def _success(self, reply: Any) -> dict[str, Any]:
        values = MessageToDict(reply)
        if isinstance(reply, a2a.ListTasksResponse):
            values = {"tasks": [], "nextPageToken": "", "totalSize": 0} | values
        return values if self._method else {"jsonrpc": "2.0", "id": self._id, "result": values}

    def _failure(self, error: RunyardError) -> dict[str, Any]:
        rest = _rest_error(error)
        return rest if self._method else self._rpc_error(-32603, rest["error"]["message"], rest["error"]["details"])

    def _refuse(self, error: a2a_errors.A2AError) -> Response:
        if self._method is None:
            code = a2a_errors.JSON_RPC_ERROR_CODE_MAP[type(error)]
            return JSONResponse(self._rpc_error(code, error.message, build_error_details(error)))
        if isinstance(error, a2a_errors.JSONParseError):
            error = a2a_errors.InvalidRequestError(error.message)
        payload = build_rest_error_payload(error)
        if error.data == {"reason": "WRONG_CONTENT_TYPE"}:
            payload["error"]["code"] = 415
        return JSONResponse(payload, payload["error"]["code"], media_type=self._media_type)

    def _rpc_error(self, code: int, message: str, details: Any) -> dict[str, Any]:
        return {"jsonrpc": "2.0", "id": self._id, "error": {"code": code, "message": message, "data": details}}

    async def _frames(self, stream: Stream) -> AsyncGenerator[str, None]:
        async with aclosing(stream):
            async for update in stream:
                yield sse.frame(dump_json(self._success(update)))


def routes(upstream: Upstream) -> list[Route]:
    async def card(request: Request) -> Response:
        name = request.path_params["name"]
        try:
            entry = await agents.get_agent(upstream, request.headers, name)
        except (NotFound, PermissionDenied):
            raise NotFound("AGENT_NOT_FOUND", f"there is no agent {name!r} that you may run") from None
        url = f"{notices.public_url(upstream, request)}/a2a/{name}"
        values = MessageToDict(tasks.card_of(entry.published, url))
        caching = {"cache-control": "private, max-age=60", "vary": "authorization, runyard-user"}
        caching["etag"] = f'"{derived_id("card", dump_json(values))}"'
        if request.headers.get("if-none-match") == caching["etag"]:
            return Response(status_code=304, headers=caching)
        return JSONResponse(values, headers=caching)

    async def serve(method: str | None, request: Request) -> Response:
        return await _Exchange(upstream, request, method).respond()

    return [
        Route("/a2a/{name}" + AGENT_CARD_WELL_KNOWN_PATH, card),
        *(Route("/a2a/{name}" + end, partial(serve, None), methods=["POST"]) for end in ("", "/")),
        *(
            Route("/a2a/{name}" + path, partial(serve, method), methods=verbs.split())
            for method, (verbs, path, _, _) in _METHODS.items()
        ),
    ]
