"""Other people's protocols. Each folder here is one, and loads at its first request.

A folder's `__init__.py` holds only `PATHS`, the prefixes that it serves. Its `routes.py` has `routes(upstream)` and,
if its errors have a shape of their own, `refusal(error)`.
"""

import asyncio
import importlib
import pkgutil

from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from runyard.gateway import errors
from runyard.gateway.upstream import Upstream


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
            handlers = errors.handlers(getattr(module, "refusal", errors.refusal))
            self._app = self._app or Starlette(routes=module.routes(self._upstream), exception_handlers=handlers)
            self._app.router.redirect_slashes = False
        await self._app(scope, receive, send)
