"""MCP's JSON-RPC results and errors."""

from importlib.metadata import version as version_of
from typing import Any

import mcp_types as types
from mcp.shared import inbound
from starlette.responses import JSONResponse, Response

from runyard.gateway import errors
from runyard.gateway.protocols.mcp import calls
from runyard.kit import errors as faults

SERVER = {"name": "runyard", "version": version_of("runyard")}
UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


def error_of(request_id: Any, code: int, message: str, data: Any = None) -> dict[str, Any]:
    error = {"code": code, "message": message} | ({} if data is None else {"data": data})
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def failure_of(error: faults.RunyardError, request_id: Any) -> dict[str, Any]:
    status = errors.status_of(error)
    code = {400: types.INVALID_PARAMS, 404: types.INVALID_PARAMS}.get(status, types.INVALID_REQUEST)
    code = types.INTERNAL_ERROR if status >= 429 else types.PARSE_ERROR if error.reason == "BAD_JSON" else code
    return error_of(request_id, code, errors.failure_of(error).message, {"reason": error.reason})


def refusal(error: faults.RunyardError, request_id: Any = None) -> Response:
    return JSONResponse(failure_of(error, request_id), errors.status_of(error), errors.retry_headers(error))


def rejection(request_id: Any, code: int, message: str, data: Any = None) -> Response:
    return JSONResponse(error_of(request_id, code, message, data), inbound.ERROR_CODE_HTTP_STATUS[code])


def reply(client: calls.Client, request_id: Any, result: dict[str, Any]) -> dict[str, Any]:
    if client.is_modern:
        result = {"resultType": "complete", "_meta": {types.SERVER_INFO_META_KEY: SERVER}, **result}
    else:
        result = {key: value for key, value in result.items() if key not in ("resultType", *UNCACHED)}
    return {"jsonrpc": "2.0", "id": request_id, "result": result}
