"""MCP's HTTP transport, with no sessions, for 2026-07-28 and the revisions that begin with `initialize`."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import urlsplit

import mcp_types as types
from mcp.shared import inbound
from mcp_types.methods import validate_client_request
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from runyard.ext.text import dump_json
from runyard.gateway import bodies, errors
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import agents, inputs, notices, sse
from runyard.gateway.protocols.mcp import calls, elicitation, tools, wire
from runyard.gateway.protocols.mcp.wire import refusal
from runyard.gateway.shapes import bad_request
from runyard.gateway.upstream import Upstream
from runyard.kit import errors as faults
from runyard.v1.admin_pb2 import WhoAmIRequest

TASKS = "io.modelcontextprotocol/tasks"
METADATA_PATH = "/.well-known/oauth-protected-resource"
_ON_TASKS = ("tasks/get", "tasks/update", "tasks/cancel")
_MODERN = ("server/discover", "tools/list", "tools/call", *_ON_TASKS)
_EARLIER = ("initialize", "ping", "tools/list", "tools/call")


class _TaskParams(BaseModel):
    taskId: str
    inputResponses: dict[str, Any] = {}


class _Endpoint:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._issuers = [each.issuer for each in upstream.settings.auth.jwt if urlsplit(each.issuer).netloc]
        # The runs of earlier clients' open calls. Such a client cancels by a request id, which no run records.
        self._open: dict[tuple[str, str], str] = {}
        self._cancelling: set[asyncio.Task[None]] = set()

    async def metadata(self, request: Request) -> Response:
        if not self._issuers:
            raise faults.NotFound("NO_ISSUER", "no JWT issuer is configured (auth.jwt); send an API key")
        resource = f"{notices.public_url(self._upstream, request)}/mcp"
        found = {"resource": resource, "authorization_servers": self._issuers, "bearer_methods_supported": ["header"]}
        return JSONResponse(found)

    async def post(self, request: Request) -> Response:
        base_url, message = notices.public_url(self._upstream, request), dict[str, Any]()
        try:
            self._check_origin(request)
            await self._upstream.call("AdminService/WhoAmI", WhoAmIRequest(), request.headers)
            message = await bodies.read_json(request, self._upstream, dict)
            return await self._receive(request, message, base_url)
        except faults.RunyardError as error:
            response = refusal(error, message.get("id"))
        if response.status_code == 401 and self._issuers:
            response.headers["www-authenticate"] = f'Bearer resource_metadata="{base_url}{METADATA_PATH}/mcp"'
        return response

    def _check_origin(self, request: Request) -> None:
        """The request's own host counts only on loopback, since a page can rebind its name to this server."""
        http, origin = self._upstream.settings.http, request.headers.get("origin", "").lower()
        is_local = request.url.hostname in ("localhost", "127.0.0.1", "::1")
        own = [http.public_url or "", str(request.base_url) * is_local]
        allowed = {"", *http.cors_origins, *("/".join(url.lower().split("/")[:3]) for url in own)}
        if not allowed & {origin, "*"}:
            raise faults.PermissionDenied("FOREIGN_ORIGIN", "this origin is not in http.cors_origins")

    async def _receive(self, request: Request, message: dict[str, Any], base_url: str) -> Response:
        request_id, method, params = message.get("id"), message.get("method"), message.get("params") or {}
        is_request = "id" in message and "method" in message
        well_formed = isinstance(params, dict) and (isinstance(method, str) or {"result", "error"} & message.keys())
        if message.get("jsonrpc") != "2.0" or not well_formed or (is_request and type(request_id) not in (str, int)):
            return wire.rejection(None, types.INVALID_REQUEST, "the body is not a JSON-RPC 2.0 message")
        # An earlier client declares what it can do only once, so the session id that it sends back holds that.
        session = request.headers.get("mcp-session-id", "")
        link = HttpLink(self._upstream, request.headers)
        client = calls.Client(link, base_url, set(session.split(".")[1:]), is_modern=False, takes_tasks=False)
        if not is_request:
            key = (session, repr(params.get("requestId")))
            if method is None and request_id is not None:
                await calls.hear_response(client, message)
            elif method == "notifications/cancelled" and key in self._open:
                await client.cancel(self._open[key])
            return Response(status_code=202)
        return await self._admit(request, client, message, params)

    async def _admit(
        self, request: Request, client: calls.Client, message: dict[str, Any], params: dict[str, Any]
    ) -> Response:
        """Finds a request's revision, and serves it if it is valid there."""
        request_id, method = message["id"], str(message["method"])
        version = request.headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER, LATEST_HANDSHAKE_VERSION)
        meta = params.get("_meta")
        if version not in HANDSHAKE_PROTOCOL_VERSIONS or (
            isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta
        ):
            name_param = "taskId" if method in _ON_TASKS else None
            route = inbound.classify_inbound_request(message, headers=request.headers, name_param=name_param)
            if isinstance(route, inbound.InboundLadderRejection):
                return wire.rejection(request_id, route.code, route.message, route.data)
            declared = inputs.validated(types.ClientCapabilities, route.client_capabilities)
            version, client.modes = route.protocol_version, elicitation.modes_of(route.client_capabilities)
            client.is_modern, client.takes_tasks = True, TASKS in (declared.extensions or {})
        if method not in (_MODERN if client.is_modern else _EARLIER):
            unknown = wire.error_of(request_id, types.METHOD_NOT_FOUND, "Method not found")
            # To an earlier client, 404 means that its session has ended.
            return JSONResponse(unknown, 404 if client.is_modern else 200)
        if method in _ON_TASKS and not client.takes_tasks:
            needed: dict[str, Any] = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
            return wire.rejection(request_id, types.MISSING_REQUIRED_CLIENT_CAPABILITY, f"declare {TASKS}", needed)
        try:
            if method not in _ON_TASKS:
                validate_client_request(method, version, params)
            return await self._serve(request, client, request_id, method, params)
        except ValidationError as error:
            return JSONResponse(wire.failure_of(bad_request(error), request_id))
        except (faults.InvalidArgument, faults.NotFound) as error:
            return JSONResponse(wire.failure_of(error, request_id))

    async def _serve(
        self, request: Request, client: calls.Client, request_id: Any, method: str, params: dict[str, Any]
    ) -> Response:
        result: dict[str, Any] = {}
        headers = {}
        match method:
            case "tools/call":
                return await self._call(request, client, request_id, params)
            case "initialize":
                asked = params["protocolVersion"]
                version = asked if asked in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
                result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": wire.SERVER}
                modes = sorted(elicitation.modes_of(params["capabilities"]))
                headers["mcp-session-id"] = ".".join([secrets.token_hex(16), *modes])
            case "server/discover":
                capabilities: dict[str, Any] = {"tools": {}, "extensions": {TASKS: {}}}
                result = {"supportedVersions": MODERN_PROTOCOL_VERSIONS, "capabilities": capabilities, **wire.UNCACHED}
            case "tools/list":
                entries = await agents.list_agents(self._upstream, request.headers)
                result = {"tools": [tools.tool_of(entry.published) for entry in entries], **wire.UNCACHED}
            case "tasks/get":
                result = await client.task(await client.link.get(_TaskParams(**params).taskId))
            case "tasks/update":
                update = _TaskParams(**params)
                await client.respond(await client.link.get(update.taskId), update.inputResponses)
            case "tasks/cancel":
                await client.cancel(_TaskParams(**params).taskId)
        return JSONResponse(wire.reply(client, request_id, result), headers=headers)

    async def _call(self, request: Request, client: calls.Client, request_id: Any, params: dict[str, Any]) -> Response:
        if not params["name"]:
            raise inputs.invalid("name", "name a tool")
        if not client.is_modern:
            params = {key: value for key, value in params.items() if key not in ("requestState", "inputResponses")}
        try:
            call = await calls.Call.begin(client, params)
        except (faults.InvalidArgument, faults.FailedPrecondition, faults.AlreadyExists) as error:
            # As a result, so that the model which made the call can put it right.
            return JSONResponse(wire.reply(client, request_id, tools.refused(errors.failure_of(error).message)))
        key = (request.headers.get("mcp-session-id", ""), repr(request_id))

        async def frames() -> AsyncGenerator[str, None]:
            if key[0]:
                self._open[key] = call.run.id
            answered = False
            try:
                async with aclosing(call.messages()) as messages:
                    async for message in messages:
                        answered = "method" not in message
                        sent = wire.reply(client, request_id, message) if answered else {"jsonrpc": "2.0", **message}
                        yield sse.frame(dump_json(sent), "message")
            except (asyncio.CancelledError, GeneratorExit):
                # Since 2026-07-28, a client cancels by hanging up.
                if client.is_modern and not answered and not self._upstream.draining.done():
                    self._cancel_soon(client, call.run.id)
                raise
            finally:
                self._open.pop(key, None)

        return sse.EventStream(
            self._upstream, frames(), lambda error: sse.frame(dump_json(wire.failure_of(error, request_id)), "message")
        )

    def _cancel_soon(self, client: calls.Client, run_id: str) -> None:
        async def cancel() -> None:
            with suppress(faults.RunyardError):
                await client.cancel(run_id)

        self._cancelling.add(task := asyncio.create_task(cancel()))
        task.add_done_callback(self._cancelling.discard)


def routes(upstream: Upstream) -> list[Route]:
    endpoint = _Endpoint(upstream)
    return [
        Route("/mcp", endpoint.post, methods=["POST"]),
        *(Route(METADATA_PATH + rest, endpoint.metadata) for rest in ("", "/mcp")),
    ]
