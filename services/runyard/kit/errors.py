"""The one map between errors and gRPC statuses."""

from collections.abc import Mapping
from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2

STATUS_DETAILS = "grpc-status-details-bin"
# gRPC refuses metadata above 8 KiB, and a message travels twice, once percent-encoded.
MAX_TEXT_BYTES = 1000
MAX_FIELD_BYTES = 3000


class RunyardError(Exception):
    """A failure whose message is fit for the caller to read."""

    code: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def __init__(
        self, reason: str, message: str, *, fields: Mapping[str, str] | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.fields = dict(fields or {})
        self.retry_after = retry_after

    @property
    def is_provider_trouble(self) -> bool:
        """A model's provider is down or rate limited, and the router expects that to pass."""
        return self.retry_after is not None and self.reason in ("PROVIDER_UNAVAILABLE", "PROVIDER_RATE_LIMITED")


class InvalidArgument(RunyardError):
    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(RunyardError):
    code = grpc.StatusCode.NOT_FOUND


class AlreadyExists(RunyardError):
    code = grpc.StatusCode.ALREADY_EXISTS


class Unauthenticated(RunyardError):
    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDenied(RunyardError):
    code = grpc.StatusCode.PERMISSION_DENIED


class FailedPrecondition(RunyardError):
    code = grpc.StatusCode.FAILED_PRECONDITION


class Aborted(RunyardError):
    code = grpc.StatusCode.ABORTED


class ResourceExhausted(RunyardError):
    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class DeadlineExceeded(RunyardError):
    code = grpc.StatusCode.DEADLINE_EXCEEDED


class Unavailable(RunyardError):
    code = grpc.StatusCode.UNAVAILABLE


class Outage(Unavailable):
    """A peer or a store is down. Unlike other failures, a run waits for it to pass."""

    REASONS = ("PEER_UNAVAILABLE", "STORE_UNAVAILABLE", "ISSUER_UNAVAILABLE", "SHUTTING_DOWN")


class StartupError(Exception):
    """The operator must fix something before the process can start."""


_BY_CODE = {kind.code: kind for kind in RunyardError.__subclasses__()}


def _cut(text: str, limit: int) -> str:
    return text[:limit].encode(errors="replace")[:limit].decode(errors="ignore")


def to_status(error: RunyardError) -> status_pb2.Status:
    status = status_pb2.Status(code=error.code.value[0], message=_cut(error.message, MAX_TEXT_BYTES))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="runyard"))
    if error.fields:
        violations = error_details_pb2.BadRequest()
        for field, description in error.fields.items():
            if violations.ByteSize() < MAX_FIELD_BYTES:
                violations.field_violations.add(field=_cut(field, 150), description=_cut(description, 350))
        status.details.add().Pack(violations)
    if error.retry_after is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        status.details.add().Pack(retry)
    return status


def from_rpc(failure: grpc.aio.AioRpcError) -> RunyardError:
    """The error that a peer raised, or an outage if the call broke on the way."""
    trailers: Any = failure.trailing_metadata() or ()
    packed = next((value for key, value in trailers if key == STATUS_DETAILS), None)
    message = failure.details() or ""
    if packed is None:
        if failure.code() in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.DEADLINE_EXCEEDED):
            return _BY_CODE[failure.code()](failure.code().name, message)
        if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
            return FailedPrecondition("WRONG_PEER", "an address in `peers` does not run the service named for it")
        return Outage("PEER_UNAVAILABLE", "a Runyard service cannot be reached; try again")
    info, violations, retry = (
        error_details_pb2.ErrorInfo(),
        error_details_pb2.BadRequest(),
        error_details_pb2.RetryInfo(),
    )
    for detail in status_pb2.Status.FromString(packed).details:
        any(detail.Unpack(target) for target in (info, violations, retry))
    kind = Outage if info.reason in Outage.REASONS else _BY_CODE.get(failure.code(), RunyardError)
    return kind(
        info.reason,
        message,
        fields={violation.field: violation.description for violation in violations.field_violations},
        retry_after=retry.retry_delay.ToMilliseconds() / 1000 if retry.HasField("retry_delay") else None,
    )
