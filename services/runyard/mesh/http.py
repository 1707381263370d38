"""The HTTP listener: metrics and probes on every process, and the gateway where it runs."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from runyard.kit.errors import StartupError
from runyard.kit.settings import Settings
from runyard.mesh.certificates import Certificates

# Longer than a load balancer keeps an idle connection, or it may send a request into one that is closing.
# Most keep theirs for 60 s, and Google Cloud for 600 s.
KEEP_ALIVE_SECONDS = 620


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        """Keeps the Date header fresh. uvicorn would wake ten times a second, to ask whether it should stop."""
        while not self.stopping.is_set():
            await self.on_tick(0)
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.stopping.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The mesh decides when to stop.


def bind(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise StartupError(f"cannot listen on {address} (http.listen): {cause}") from None
    # Connections inherit this. Without it, each reply can stall for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def application(registry: CollectorRegistry, is_ready: Callable[[], bool], gateway: ASGIApp | None) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp
        match scope["path"]:
            case "/metrics":
                app = Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
            case "/healthz":
                app = PlainTextResponse("alive\n")
            case "/readyz":
                app = PlainTextResponse("ready\n") if is_ready() else PlainTextResponse("not ready\n", 503)
            case _:
                app = gateway or PlainTextResponse("the gateway does not run in this process\n", 404)
        await app(scope, receive, send)

    return route


@asynccontextmanager
async def serve_http(
    app: ASGIApp, listener: socket.socket, settings: Settings, certificates: Certificates | None
) -> AsyncIterator[None]:
    tls = settings.tls
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=round(settings.drain_seconds),
        ssl_certfile=tls.cert_file,
        ssl_keyfile=tls.key_file,
        ssl_ca_certs=str(tls.ca_file) if tls.require_client_cert else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if tls.require_client_cert else ssl.CERT_NONE,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"tls.cert_file or tls.key_file cannot be used: {error}") from None
    if certificates and config.ssl:
        certificates.show_in(config.ssl)
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.stopping.set()
        await serving
