"""Where sign-in links and issuers send a browser.

Only the user that a sign-in is for may take it a step further, and a browser brings no credential to these addresses.
So they hand over to the console, which has one. Behind a proxy that adds the user's, they take the step themselves.
"""

from functools import partial
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from runyard.gateway.protocols.notices import public_url
from runyard.gateway.upstream import Upstream
from runyard.v1.tool_pb2 import FinishSignInRequest, StartSignInRequest


def routes(upstream: Upstream) -> list[Route]:
    return [
        Route("/oauth/{name}/sign-in", partial(_start, upstream)),
        Route("/oauth/{name}/callback", partial(_finish, upstream)),
        Route("/oauth/callback", _console_signed_in),
    ]


async def _start(upstream: Upstream, request: Request) -> Response:
    name, link_for = request.path_params["name"], request.query_params.get("for", "")
    if not _has_credential(request):
        return _to_console(f"connections?{urlencode({'connect': name, 'for': link_for})}")
    asked = StartSignInRequest(credential=name, link_for=link_for)
    return RedirectResponse((await upstream.call("ToolService/StartSignIn", asked, request.headers)).url, 303)


async def _finish(upstream: Upstream, request: Request) -> Response:
    landed = f"{public_url(upstream, request)}/oauth/{request.path_params['name']}/callback?{request.url.query}"
    if not _has_credential(request):
        return _to_console(f"connections?{urlencode({'callback': landed})}")
    await upstream.call("OrchestratorService/FinishSignIn", FinishSignInRequest(callback_url=landed), request.headers)
    return _to_console("connections")


async def _console_signed_in(request: Request) -> Response:
    return RedirectResponse(f"../#/signed-in?{urlencode(request.query_params.multi_items())}", 303)


def _has_credential(request: Request) -> bool:
    """A browser may send Basic by itself, for a proxy."""
    return request.headers.get("authorization", "").lower().startswith("bearer ")


def _to_console(route: str) -> Response:
    return RedirectResponse(f"../../#/{route}", 303)
