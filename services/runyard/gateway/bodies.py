"""Reads request bodies, within limits."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.types import Scope

from runyard.ext.text import parse_json
from runyard.gateway.shapes import Shape
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import FailedPrecondition, InvalidArgument
from runyard.kit.rpc.arrivals import SMALL_BYTES
from runyard.kit.settings.core import MIB
from runyard.kit.sharing import Gate, offload, working_for
from runyard.v1.admin_pb2 import WhoAmIRequest

T = TypeVar("T")
S = TypeVar("S", bound=Shape)

# Of the large bodies of open requests. Each takes about three times its size.
HELD_BYTES, SPARE_BYTES = 48 * MIB, 24 * MIB
# A stream may stay open for days, and must not keep others out for that long.
HELD_SECONDS = 120
_BOUND = "runyard.bodies"
# Parsed JSON can take thirty times the memory of its text, so bytes alone are no bound.
MAX_JSON_VALUES = 200_000


def check_content_type(request: Request, *accepted: str) -> None:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() not in accepted:
        raise InvalidArgument("WRONG_CONTENT_TYPE", f"send `Content-Type: {'` or `'.join(accepted)}`")


@contextmanager
def bounded(scope: Scope, gate: Gate) -> Iterator[None]:
    """Around each request. A large body has a share of the gate until its response ends, as it stays in memory."""
    with ExitStack() as ending:
        scope[_BOUND] = gate, ending
        yield


def _may_be_large(request: Request) -> bool:
    headers = request.headers
    packed = "content-encoding" in headers or "connect-content-encoding" in headers
    return packed or "transfer-encoding" in headers or int(headers.get("content-length", 0)) > SMALL_BYTES


async def check_credential(request: Request, upstream: Upstream) -> None:
    """Keeps a stranger from filling memory. A small body is left to the one check by the service that it is for."""
    if _may_be_large(request):
        with suppress(FailedPrecondition):  # This gateway has no orchestrator.
            caller = await upstream.call("AdminService/WhoAmI", WhoAmIRequest(), request.headers)
            working_for.set((caller.tenant, caller.user))


async def read_body(request: Request, limit: int, setting: str) -> bytes:
    too_large = InvalidArgument("BODY_TOO_LARGE", f"the body is over {limit} bytes ({setting})")
    if (length := int(request.headers.get("content-length", 0))) > limit:
        raise too_large
    share, body = None, bytearray()
    if _may_be_large(request):
        gate, ending = request.scope[_BOUND]
        share = ending.enter_context(await gate.enter(length or limit // 4))
        ending.callback(asyncio.get_running_loop().call_later(HELD_SECONDS, share.resize, 0).cancel)
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    if share:
        share.resize(len(body))
    return bytes(body)


def _too_many_values(data: bytes) -> bool:
    if sum(map(data.count, b",[{")) <= MAX_JSON_VALUES:
        return False
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_JSON_VALUES)
    outside_strings = b"".join(pieces[::2])
    return sum(map(outside_strings.count, b",[{")) > MAX_JSON_VALUES


async def from_json(data: bytes, max_depth: int, convert: Callable[[dict[str, Any]], T], mend: bool = False) -> T:
    """Parses and converts a JSON object, off the event loop if it is large."""

    def work() -> T:
        if len(data) > MAX_JSON_VALUES and _too_many_values(data):
            raise InvalidArgument("BAD_JSON", f"the body holds over {MAX_JSON_VALUES} JSON values")
        try:
            value = parse_json(data.decode("utf-8-sig") or "{}", max_depth, mend=mend)
        except ValueError as error:
            raise InvalidArgument("BAD_JSON", f"the body is not usable JSON: {error}") from None
        if not isinstance(value, dict):
            raise InvalidArgument("BAD_JSON", "the body must be a JSON object")
        return convert(value)

    return work() if len(data) <= SMALL_BYTES else await offload(work)


async def read_json(
    request: Request, upstream: Upstream, convert: Callable[[dict[str, Any]], T], *, uploads: bool = False
) -> T:
    """A JSON body, converted. One that `uploads` may carry files, and has the larger limit.

    It also has lone surrogates mended, since a chat app that cuts an emoji in two sends it with every later request.
    """
    check_content_type(request, "application/json")
    await check_credential(request, upstream)
    setting = "max_upload_bytes" if uploads else "max_body_bytes"
    data = await read_body(request, getattr(upstream.settings.http, setting), f"http.{setting}")
    return await from_json(data, upstream.settings.limits.json_depth, convert, mend=uploads)


async def read_shape(request: Request, upstream: Upstream, shape: type[S]) -> S:
    return await read_json(request, upstream, shape.parse)
