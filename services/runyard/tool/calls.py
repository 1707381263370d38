"""A call as Runyard's own tools see it, and the ways in which they can end it beyond those of an extension."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from runyard.ext import OutcomeUnknown, ToolContext, ToolError
from runyard.kit.identity import Caller
from runyard.kit.telemetry import traceparent
from runyard.v1.message_pb2 import Effect
from runyard.v1.tool_pb2 import Need, NeedMet

# Gives the answer, or nothing if none will come.
Ask = Callable[[Need], Awaitable[NeedMet | None]]


class ServerFailure(OutcomeUnknown):
    """The other side answered that it failed, perhaps half way. For a read, that is the end of it."""


class Unauthorized(ToolError):
    """A 401, or gRPC's UNAUTHENTICATED: the server did nothing, for want of a good credential."""

    def __init__(self, message: str, challenge: str = "") -> None:
        super().__init__(message)
        # The WWW-Authenticate header.
        self.challenge = challenge


class InNeed(ToolError):
    """The attempt took no effect, for lack of something that the run can wait for."""

    def __init__(self, need: Need) -> None:
        super().__init__(f"The call needs an answer that it was not given: {need.prompt}")
        self.need = need


@dataclass(frozen=True, kw_only=True)
class Call(ToolContext):
    caller: Caller
    effect: Effect.ValueType
    collections: Sequence[str]
    prefer_shared: bool
    redact_pii: bool
    # The span of the RPC. A write runs apart from its RPC, so it does not inherit that.
    parent: str
    # The answer to the need with which the attempt before this one ended.
    met: NeedMet | None
    # A replay never uses its owner's connections.
    replay: bool = False
    # What the run was given, by credential. No tool is handed these.
    tokens: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The headers that the tool's `credential` stands for.
    granted: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Keeps the call open while the run waits for a need. A read has none, since it can simply start again.
    ask: Ask | None = None

    def headers(self) -> dict[str, str]:
        """What goes out with the call, over any protocol."""
        headers = {"idempotency-key": quote(self.call_id, safe="/:"), "traceparent": traceparent(), **self.granted}
        return {name: value for name, value in headers.items() if value}


@dataclass(frozen=True)
class Refusal:
    """Headers that a server answered with a 401."""

    granted: Mapping[str, str] = field(repr=False)
    error: Unauthorized
