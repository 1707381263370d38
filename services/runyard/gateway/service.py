"""The gateway's entry point. The rest loads on the first request, so that it costs a start nothing."""

import asyncio
import importlib

from starlette.types import ASGIApp, Receive, Scope, Send

from runyard.kit.node import Lifecycle
from runyard.kit.rpc.peers import Channels
from runyard.kit.settings import Settings
from runyard.kit.telemetry import Tracer


def application(settings: Settings, channels: Channels, tracer: Tracer, lifecycle: Lifecycle) -> ASGIApp:
    app: ASGIApp | None = None

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal app
        if app is None:
            module = await asyncio.to_thread(importlib.import_module, "runyard.gateway.app")
            app = app or module.build(settings, channels, tracer, lifecycle)
        await app(scope, receive, send)

    return serve
