"""Turns every API's errors, in a status or inside a stream, into faults."""

import errno
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from runyard.ext import Fault, ProviderError

MAX_RETRY_AFTER = 3600
NO_WAY_IN = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)

BY_STATUS = {
    401: Fault.BAD_KEY,
    402: Fault.NO_CREDIT,
    403: Fault.BAD_KEY,
    404: Fault.NOT_FOUND,
    408: Fault.UNAVAILABLE,
    409: Fault.UNAVAILABLE,
    413: Fault.TOO_LONG,
    424: Fault.UNAVAILABLE,
    429: Fault.RATE_LIMITED,
    501: Fault.REJECTED,
    505: Fault.REJECTED,
}
# An error inside a stream has a name but no status.
STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "validationException": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "slow_down": 429,
    "throttlingException": 429,
    "serviceUnavailableException": 503,
    "overloaded_error": 529,
}
# These faults come under many statuses, or inside a stream with none, and are known by their code or type.
BY_NAME = {
    Fault.NO_CREDIT: r"insufficient_quota|credit_balance|spend_limit|usage_limit|billing_(error|required|hard|not)",
    Fault.TOO_LONG: r"context_length_exceeded|exceed_context_size|request_too_large",
    Fault.NOT_FOUND: r"model_(not_found|permission_blocked|terms_required)",
    Fault.MALFORMED: r"tool_use_failed|json_validate_failed|output_parse_failed",
    # One user's input must not rest a model for everyone.
    Fault.REJECTED: r"image|_policy|policy_violation|content_filter|moderation|data_residency",
}
# These have no code of their own. They are matched from the start, since the rest of a message may quote a user.
BY_MESSAGE = {
    Fault.NO_CREDIT: r"Your credit balance is too low|You have reached your specified .*usage limits",
    Fault.BAD_KEY: r"API key not valid|Please pass a valid API key|Incorrect API key",
    Fault.NOT_FOUND: (
        r"You don't have access to the model"
        r"|Project \S+ does not have access to model|User: \S+ is not authorized to perform: bedrock:InvokeModel"
    ),
    Fault.MALFORMED: r"error parsing tool call|Failed to parse tool call",
}
TOO_LONG = re.compile(r"context[ _](length|window|size|limit)|(prompt|input) is too long|input token count", re.I)
STATED_WINDOW = re.compile(
    r"(?:This (?:model|endpoint)'s maximum context length is|prompt is too long: \d+ tokens >"
    r"|request \(\d+ tokens\) exceeds the available context size) \(?(\d{3,9})\b"
)


def classify(status: int | None, body: Any, headers: Mapping[str, str] | None = None) -> ProviderError:
    error = _error_in(body)
    message = str(error.get("message") or error.get("detail") or "no reason given")[:2000]
    details = error["details"] if isinstance(error.get("details"), dict) else {}
    names = [str(source.get(key)) for source in (error, details) for key in ("error_code", "code", "type")]
    stated = [status, error.get("status_code"), error.get("code"), *map(STATUS_OF_NAME.get, names)]
    code = next((value for value in stated if isinstance(value, int) and 300 <= value < 600), 500)
    fault = BY_STATUS.get(code, Fault.REJECTED if code < 500 else Fault.UNAVAILABLE)
    known = [fault for fault, pattern in BY_NAME.items() if re.search(pattern, " ".join(names))]
    known += [fault for fault, pattern in BY_MESSAGE.items() if re.match(pattern, message)]
    if known and (known[0], status) != (Fault.NOT_FOUND, 400):
        fault = known[0]
    elif code == 403 and "moderation" in message:
        fault = Fault.REJECTED
    elif fault is Fault.REJECTED and TOO_LONG.search(message):
        fault = Fault.TOO_LONG
    if fault is Fault.BAD_KEY:  # Providers quote parts of the key.
        message = "the API key was rejected, or may not use this model"
    window = int(found[1]) if (found := STATED_WINDOW.match(message)) else None
    message = f"{message} (HTTP {status})" if status else message
    return ProviderError(
        fault, message, _retry_after(headers or {}), context_window=window, overloaded=code in (503, 529)
    )


def _error_in(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    return body if isinstance(body, dict) else {"message": body}


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for header, seconds_in in (
        ("retry-after-ms", lambda value: float(value) / 1000),
        ("retry-after", float),
        ("retry-after", lambda value: parsedate_to_datetime(value).timestamp() - time.time()),
    ):
        with suppress(KeyError, ValueError, OverflowError):
            return float(min(max(0.0, seconds_in(headers[header])), MAX_RETRY_AFTER))
    return None


def unreachable(error: Exception) -> ProviderError:
    cause = error.__cause__ or error
    refused = any(getattr(each, "errno", None) in NO_WAY_IN for each in (cause, cause.__cause__))
    message = f"it cannot be reached or did not answer: {str(cause) or 'it timed out'}"
    return ProviderError(Fault.UNAVAILABLE, message, overloaded=refused)
