"""Every HTTP route, and what all responses have in common."""

import re
from urllib.parse import quote_from_bytes

from opentelemetry.trace import SpanKind
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runyard.gateway import bodies, connect, console, errors, oauth, protocols, rest
from runyard.gateway.upstream import Upstream
from runyard.kit.node import Lifecycle
from runyard.kit.rpc.peers import Channels
from runyard.kit.settings import Settings
from runyard.kit.sharing import Gate
from runyard.kit.telemetry import Tracer

RESPONSE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
    "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-store",
    # Or nginx holds a stream's events back.
    "x-accel-buffering": "no",
}
EXPOSED_HEADERS = ["retry-after", "location", "www-authenticate", "x-should-retry", "mcp-session-id"]
_UNPRINTABLE = re.compile(rb"[^ -~]+")


def build(settings: Settings, channels: Channels, tracer: Tracer, lifecycle: Lifecycle) -> ASGIApp:
    upstream, large_bodies = Upstream(settings, channels, lifecycle), Gate(bodies.HELD_BYTES, bodies.SPARE_BYTES)
    routes = [
        *rest.routes(upstream),
        *connect.routes(upstream),
        *protocols.routes(upstream),
        *oauth.routes(upstream),
        *console.routes(),
    ]
    starlette = Starlette(routes=routes, exception_handlers=errors.handlers())
    starlette.router.redirect_slashes = False
    app: ASGIApp = starlette
    if settings.http.cors_origins:
        methods = ["GET", "POST", "DELETE"]
        app = CORSMiddleware(app, settings.http.cors_origins, methods, ["*"], expose_headers=EXPOSED_HEADERS)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        # gRPC metadata is printable ASCII, and services read `runyard-user` percent-encoded.
        scope["headers"] = [(name, _UNPRINTABLE.sub(_percent_encode, value)) for name, value in scope["headers"]]

        async def respond(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_headers(message, secure=scope["scheme"] == "https")
                route = getattr(scope.get("route"), "path", "")
                span.update_name(f"{scope['method']} {route}" if route else "HTTP")
                span.set_attributes({"http.route": route, "http.response.status_code": message["status"]})
            await send(message)

        parent = Headers(scope=scope).get("traceparent", "")
        with tracer.span("HTTP", kind=SpanKind.SERVER, parent=parent) as span, bodies.bounded(scope, large_bodies):
            await app(scope, receive, respond)

    return serve


def _percent_encode(match: re.Match[bytes]) -> bytes:
    return quote_from_bytes(match[0]).encode()


def _add_headers(response: Message, secure: bool) -> None:
    headers = MutableHeaders(scope=response)
    for name, value in RESPONSE_HEADERS.items():
        headers.setdefault(name, value)
    if secure:
        headers["strict-transport-security"] = "max-age=31536000"
    if response["status"] == 401:
        headers.setdefault("www-authenticate", "Bearer")
    if response["status"] == 429:
        headers.setdefault("retry-after", "1")
