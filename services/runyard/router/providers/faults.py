"""Turns every API's errors, in a status or inside a stream, into faults."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from runyard.ext import Fault, ProviderError

MAX_RETRY_AFTER = 3600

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
}
# An error inside a stream has a name but no status.
STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "validationException": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "slow_down": 429,
    "throttlingException": 429,
}
NO_CREDIT_NAMES = {"insufficient_quota", "billing_error", "enforced_spend_limit_reached"}
# These come as a 400. They are matched from the start, since the rest of a message may quote a user.
NO_CREDIT = re.compile(r"Your credit balance is too low|You have reached your specified .*usage limits")
BAD_KEY = re.compile(r"API key not valid|Please pass a valid API key|Incorrect API key")
TOO_LONG = re.compile(r"context[ _](length|window|size|limit)|(prompt|input) is too long|input token count", re.I)


def classify(status: int | None, body: Any, headers: Mapping[str, str] | None = None) -> ProviderError:
    error = _error_in(body)
    message = str(error.get("message") or error.get("detail") or "no reason given")[:2000]
    details = error["details"] if isinstance(error.get("details"), dict) else {}
    names = [str(source.get(key)) for source in (error, details) for key in ("error_code", "code", "type")]
    stated = [status, error.get("status_code"), error.get("code"), *map(STATUS_OF_NAME.get, names)]
    code = next((value for value in stated if isinstance(value, int) and 300 <= value < 600), 500)
    fault = BY_STATUS.get(code, Fault.REJECTED if code < 500 else Fault.UNAVAILABLE)
    if NO_CREDIT_NAMES.intersection(names) or NO_CREDIT.match(message):
        fault = Fault.NO_CREDIT
    elif BAD_KEY.match(message):
        fault = Fault.BAD_KEY
    elif code == 403 and "moderation" in message:  # One user's input must not rest a provider for everyone.
        fault = Fault.REJECTED
    elif "context_length_exceeded" in names or (fault is Fault.REJECTED and TOO_LONG.search(message)):
        fault = Fault.TOO_LONG
    if fault is Fault.BAD_KEY:  # Providers quote parts of the key.
        message = "the API key was rejected, or may not use this model"
    return ProviderError(fault, f"{message} (HTTP {status})" if status else message, _retry_after(headers or {}))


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
    return ProviderError(Fault.UNAVAILABLE, f"it cannot be reached or did not answer: {error.__cause__ or error}")
