from starlette.applications import Starlette
from starlette.types import ASGIApp

from runyard.kit.node import Lifecycle
from runyard.kit.rpc.peers import Channels
from runyard.kit.settings import Settings
from runyard.kit.telemetry import Tracer


def application(settings: Settings, channels: Channels, tracer: Tracer, lifecycle: Lifecycle) -> ASGIApp:
    return Starlette()
