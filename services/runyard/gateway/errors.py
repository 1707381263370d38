"""Errors as HTTP responses."""

import math
from collections.abc import Callable
from typing import Any

from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from runyard.ext.text import clean
from runyard.gateway.shapes import Failure
from runyard.kit.errors import InvalidArgument, NotFound, RunyardError, to_status

# As the Connect protocol has it.
_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
# Where HTTP has a more exact word than gRPC.
_STATUS_BY_REASON = {"WRONG_METHOD": 405, "BODY_TOO_LARGE": 413, "WRONG_CONTENT_TYPE": 415}


def failure_of(error: RunyardError) -> Failure:
    return Failure(
        code=error.code.name.lower(),
        reason=error.reason,
        message=to_status(error).message,
        fields={clean(field[:150]): clean(problem[:350]) for field, problem in error.fields.items()},
    )


def retry_headers(error: RunyardError) -> dict[str, str]:
    return {} if error.retry_after is None else {"retry-after": str(max(1, math.ceil(error.retry_after)))}


def status_of(error: RunyardError) -> int:
    return _STATUS_BY_REASON.get(error.reason) or _STATUS.get(error.code, 500)


def refusal(error: RunyardError) -> Response:
    return failure_of(error).as_response(status_of(error), retry_headers(error))


def handlers(render: Callable[[RunyardError], Response] = refusal) -> dict[Any, Any]:
    """For a Starlette application whose errors look as `render` makes them."""

    async def refuse(request: Request, error: RunyardError) -> Response:
        return render(error)

    async def no_route(request: Request, error: HTTPException) -> Response:
        if error.status_code != 405:
            return render(
                NotFound("NO_ROUTE", "no such route; /api/v1/openapi.json lists them, and OpenAI's are under /v1")
            )
        response = render(InvalidArgument("WRONG_METHOD", f"this route does not take {request.method}"))
        response.headers.update(error.headers or {})
        return response

    async def gone(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    return {RunyardError: refuse, HTTPException: no_route, ClientDisconnect: gone}
