"""Other people's protocols. Each folder here is one, and loads at its first request.

A folder's `__init__.py` holds only `PATHS`, the prefixes that it serves. Its `routes.py` has `routes(upstream)` and,
if its errors have a shape of their own, `refusal(error)`.
"""

import asyncio
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from runyard.gateway import errors
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import InvalidArgument, NotFound, RunyardError, Unauthenticated
from runyard.v1.admin_pb2 import WhoAmIRequest


def packages() -> list[str]:
    return [f"{__name__}.{found.name}" for found in pkgutil.iter_modules(__path__) if found.ispkg]


def routes(upstream: Upstream) -> list[Route]:
    return [
        Route(prefix + rest, protocol)
        for protocol in (_Protocol(package, upstream) for package in packages())
        for prefix in importlib.import_module(protocol.package).PATHS
        for rest in ("", "/{rest:path}")
    ]


class _Protocol:
    def __init__(self, package: str, upstream: Upstream) -> None:
        self.package, self._upstream = package, upstream
        self._app: Starlette | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            module = await asyncio.to_thread(importlib.import_module, f"{self.package}.routes")
            self._app = self._app or self._build(module)
        await self._app(scope, receive, send)

    def _build(self, module: ModuleType) -> Starlette:
        render: Callable[[RunyardError], Response] = getattr(module, "refusal", errors.refusal)

        async def refuse(request: Request, error: RunyardError) -> Response:
            """A bad key is the first thing to mend, whatever else is wrong with the request."""
            try:
                await self._upstream.call("AdminService/WhoAmI", WhoAmIRequest(), request.headers)
            except RunyardError as other:
                error = other if isinstance(other, Unauthenticated) else error
            return render(error)

        handlers: dict[Any, Any] = errors.handlers(render) | {InvalidArgument: refuse, NotFound: refuse}
        app = Starlette(routes=module.routes(self._upstream), exception_handlers=handlers)
        app.router.redirect_slashes = False
        return app
