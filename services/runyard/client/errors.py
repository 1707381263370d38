"""A failed call, with what the server said about it."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

# Runyard gives every failure a reason, so one of these without a reason comes from the connection.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_OUTAGES = ("UNREACHABLE", "PEER_UNAVAILABLE", "STORE_UNAVAILABLE", "ISSUER_UNAVAILABLE", "SHUTTING_DOWN")


class RunyardError(Exception):
    """`reason` is a stable name, `fields` says what is wrong by request path, and `retry_after` is in seconds."""

    def __init__(
        self,
        code: grpc.StatusCode,
        reason: str,
        message: str,
        fields: dict[str, str] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, reason, message, fields, retry_after)
        self.code, self.reason, self.message = code, reason, message
        self.fields, self.retry_after = fields or {}, retry_after

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"

    @property
    def is_outage(self) -> bool:
        """The server, or something behind it, is down for now. The call may or may not have taken effect."""
        return self.reason in _OUTAGES

    @classmethod
    def from_rpc(cls, failure: Any) -> "RunyardError":
        """Reads the `grpc.RpcError` that a raw stub raised."""
        code, message = failure.code(), failure.details() or ""
        packed = {key: value for key, value in failure.trailing_metadata() or ()}.get("grpc-status-details-bin")  # noqa: C416
        if packed is None:
            if code == grpc.StatusCode.UNIMPLEMENTED:
                return cls(code, "WRONG_PEER", "that service does not run at this address; give its own in `peers`")
            if code in _BROKEN:
                return cls(grpc.StatusCode.UNAVAILABLE, "UNREACHABLE", f"the server cannot be reached: {message}")
            return cls(code, code.name, message)
        info, bad, retry = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest(), error_details_pb2.RetryInfo()
        for detail in status_pb2.Status.FromString(packed).details:
            for known in (info, bad, retry):
                detail.Unpack(known)
        fields = {violation.field: violation.description for violation in bad.field_violations}
        delay = retry.retry_delay.ToMilliseconds() / 1000 if retry.HasField("retry_delay") else None
        return cls(code, info.reason, message, fields, delay)
