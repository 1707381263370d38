"""One process of the mesh, from its first listener to its last flush."""

import asyncio
import importlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from runyard import ext
from runyard.ext.text import suggest
from runyard.kit import folder
from runyard.kit.allocator import return_freed_memory
from runyard.kit.auth import Authenticator
from runyard.kit.bus import Bus
from runyard.kit.bus.local import LocalBus
from runyard.kit.errors import StartupError
from runyard.kit.ids import new_id
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.node import Lifecycle, Node
from runyard.kit.reloading import RELOADED
from runyard.kit.rpc import transport
from runyard.kit.rpc.handlers import Handlers
from runyard.kit.rpc.peers import Channels, Peers
from runyard.kit.sealing import open_keyring
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.kit.telemetry import Telemetry
from runyard.mesh import SERVICES
from runyard.mesh.certificates import Certificates
from runyard.mesh.health import Health
from runyard.mesh.reload import Reloader
from runyard.orchestrator.engine.leases import mark_restored

log = logging.getLogger(__name__)

CHECK_SECONDS = 2
REWRAP_SECONDS = 10


@dataclass
class Process:
    # Gives the changed settings that need a restart. After a StartupError nothing has changed.
    reload: Callable[[Settings], Awaitable[list[str]]]
    grpc_address: str = ""
    # A private loopback port with no TLS, for commands on this machine.
    local_address: str = ""
    # Empty for a one-off mesh.
    http_address: str = ""
    # Empty where only the gateway runs, which holds no secret.
    root_key: str = ""
    tokens: MeshTokens | None = None


def _listen(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        causes = "it is in use or not this machine's" + (", or the TLS files are not PEM" if credentials else "")
        raise StartupError(f"cannot listen on {address} (grpc.listen): {causes}") from None
    return f"{address.rpartition(':')[0]}:{port}"


def _secrets(settings: Settings) -> tuple[str, MeshTokens]:
    auth, data = settings.auth, settings.data_dir
    root_key = auth.admin_key.get_secret_value() if auth.admin_key else None
    secret = auth.mesh_secret.get_secret_value() if auth.mesh_secret else None
    return root_key or folder.stored_secret(data / folder.ROOT_KEY_FILE, "ry_"), MeshTokens(
        secret or folder.stored_secret(data / folder.MESH_SECRET_FILE),
        [accepted.get_secret_value() for accepted in auth.accepted_mesh_secrets if accepted],
    )


def _open_bus(settings: Settings) -> Bus:
    if not settings.redis_url:
        return LocalBus()
    from runyard.kit.bus.redis import RedisBus

    return RedisBus(settings.redis_url.get_secret_value())


@asynccontextmanager
async def run_process(
    settings: Settings,
    services: Collection[str] = SERVICES,
    *,
    one_off: bool = False,
    extensions: Sequence[ext.Extension] = (),
    on_busy: Callable[[], None] = lambda: None,
) -> AsyncIterator[Process]:
    """Serves until the block ends, then drains. A one-off mesh has no HTTP, and only a private gRPC port.

    `on_busy` is called again and again while another process holds the data folder, and may raise.
    """
    for name in services:
        if name not in SERVICES:
            raise StartupError(f"no service {name!r}{suggest(name, SERVICES)}")
    return_freed_memory()
    grpc_services = [name for name in SERVICES if name in services and name != "gateway"]
    lifecycle, status = Lifecycle(), Health()
    reloader = Reloader(settings, lifecycle)
    process = Process(reloader.reload)
    # Things stop in the reverse of the order in which they start.
    async with AsyncExitStack() as stack:
        if not settings.database_url and grpc_services:
            await stack.enter_async_context(folder.hold_folder(settings.data_dir, grpc_services, on_busy))
        age = round(settings.grpc.max_connection_age_seconds * 1000)
        server = grpc.aio.server(options=[*transport.SERVER_OPTIONS, ("grpc.max_connection_age_ms", age)])
        stack.push_async_callback(server.stop, None)
        if one_off:
            local = process.grpc_address = _listen(server, "127.0.0.1:0", None)
        else:
            from runyard.mesh import http

            transport.check_listener("grpc.listen", settings.grpc.listen, settings.tls)
            transport.check_listener("http.listen", settings.http.listen, settings.tls)
            if certificates := Certificates(settings.tls) if settings.tls.cert_file else None:
                lifecycle.on_reload.append(certificates.prepare)
            credentials = certificates.grpc_credentials() if certificates else None
            process.grpc_address = _listen(server, settings.grpc.listen, credentials)
            listener = stack.enter_context(http.bind(settings.http.listen))
            process.http_address = f"{settings.http.listen.rpartition(':')[0]}:{listener.getsockname()[1]}"
            # With the port that it got, for links to this process.
            bound = settings.http.model_copy(update={"listen": process.http_address})
            settings = reloader.as_bound = settings.model_copy(update={"http": bound})
            # Services in one process call each other on a loopback port of their own, with no need of TLS.
            local = _listen(server, "127.0.0.1:0", None)
        process.local_address = local
        telemetry = Telemetry()
        stack.push_async_callback(asyncio.to_thread, telemetry.close)
        channels = Channels(settings, frozenset(grpc_services), local)
        stack.push_async_callback(channels.close)

        if grpc_services:
            process.root_key, tokens = _secrets(settings)
            process.tokens = tokens
            # Others may be serving from a shared database, which a passing command must not migrate under them.
            may_migrate = not (one_off and settings.database_url)
            opening = open_database(settings, may_migrate=may_migrate, on_restore=mark_restored)
            database = status.database = await stack.enter_async_context(opening)
            keyring = await open_keyring(database, settings, visiting=one_off and database.postgres)
            bus = _open_bus(settings)
            stack.push_async_callback(bus.close)
            reloader.announce = partial(bus.publish, RELOADED, b"")
        stack.push_async_callback(lifecycle.close)
        if grpc_services:
            handlers = Handlers(Authenticator(database, process.root_key, tokens, settings.auth.jwt))
            lifecycle.every(CHECK_SECONDS, handlers.streams.recheck)
            if not one_off:
                lifecycle.every(REWRAP_SECONDS, keyring.keep_wrapped)
            peers, instance = Peers(channels, tokens), new_id("node")
            try:
                installed = [*ext.installed(settings.extensions), *extensions]
                for name in grpc_services:
                    tracer = telemetry.tracer(name)
                    node = Node(
                        settings,
                        database,
                        bus,
                        peers,
                        tokens,
                        keyring,
                        tracer,
                        telemetry.meter,
                        installed,
                        lifecycle,
                        instance,
                        one_off,
                    )
                    serve = importlib.import_module(f"runyard.{name}.service").serve
                    for descriptor, servicer in (await stack.enter_async_context(serve(node))).items():
                        server.add_generic_rpc_handlers([handlers.for_service(descriptor, servicer, tracer)])
                        status.names.append(descriptor.full_name)
            except ext.ExtensionError as error:
                raise StartupError(str(error)) from error

        await status.set(False)
        health_pb2_grpc.add_HealthServicer_to_server(status.servicer, server)
        reflection.enable_server_reflection([*status.names[1:], health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        await server.start()
        stack.push_async_callback(server.stop, settings.drain_seconds)
        if not one_off:
            gateway = None
            if "gateway" in services:
                from runyard.gateway.service import application

                gateway = application(settings, channels, telemetry.tracer("gateway"), lifecycle)
            app = http.application(telemetry.registry, lambda: status.ready, gateway)
            await stack.enter_async_context(http.serve_http(app, listener, settings, certificates))

        @stack.push_async_callback
        async def drain() -> None:
            status.stopping = True
            await status.set(False)
            lifecycle.draining.set()
            await asyncio.gather(*(hook() for hook in lifecycle.on_drain))

        for hook in lifecycle.on_ready:
            await hook()
        lifecycle.ready.set()
        await status.set(True)
        lifecycle.every(CHECK_SECONDS, status.check)
        yield process
