"""How a model API plugs into the router. The built-in adapters use this too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import Completion, GenerateRequest


class Fault(Enum):
    """Why an attempt failed, which decides what rests and what is tried next. The value is the error's reason."""

    REJECTED = "MODEL_REJECTED_REQUEST"
    TOO_LONG = "CONTEXT_WINDOW_EXCEEDED"
    CUT_OFF = "TRUNCATED_TOOL_CALL"
    # The model wrote a tool call or JSON that its provider could not read. It is told so, and asked again.
    MALFORMED = "MODEL_OUTPUT_MALFORMED"
    NOT_FOUND = "MODEL_NOT_FOUND"
    BAD_KEY = "PROVIDER_KEY_REJECTED"
    NO_CREDIT = "PROVIDER_OUT_OF_CREDIT"
    RATE_LIMITED = "PROVIDER_RATE_LIMITED"
    UNAVAILABLE = "PROVIDER_UNAVAILABLE"
    # A mistake in the client's own code.
    BROKEN = "PROVIDER_ADAPTER_FAILED"


class ProviderError(Exception):
    """A failed attempt. The caller reads the message."""

    def __init__(
        self,
        fault: Fault,
        message: str,
        retry_after: float | None = None,
        *,
        context_window: int | None = None,
        overloaded: bool = False,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.reason = fault.value
        self.retry_after = retry_after
        # The model's real window, if a refusal for length names it.
        self.context_window = context_window
        # The provider turns away any request, so nobody else need try it to be sure.
        self.overloaded = overloaded or fault is Fault.RATE_LIMITED

    def saying(self, message: str) -> "ProviderError":
        """The same failure in other words, and with no traceback."""
        window, overloaded = self.context_window, self.overloaded
        return ProviderError(self.fault, message, self.retry_after, context_window=window, overloaded=overloaded)


@dataclass(frozen=True)
class Endpoint:
    """One entry under `providers`."""

    name: str
    api: str
    # None means the vendor's own address. Only then may a client take credentials from the environment.
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    region: str | None = None
    timeout_seconds: float = 120
    accept_unfinished_streams: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class ModelCall:
    """One attempt.

    The request is ready to send: it fits the model, starts with the user, pairs every call with its result, has
    portable tool names and call ids, holds references as text, and has only thinking that this model may be shown.
    """

    # Without the provider's name.
    model: str
    # A client must keep to `settings.max_output_tokens` if it is set.
    request: GenerateRequest
    # Takes each piece of the answer as it comes. Call it on the event loop.
    write: Callable[[str], None]
    # Fill in token counts as soon as they are known, so that a broken attempt is charged too.
    usage: Usage = field(default_factory=Usage)
    # Characters of thinking and tool arguments so far, for an estimate if no counts come.
    unwritten: int = 0
    # The window that the request was fitted to.
    context_window: int = 0
    # What the server calls itself, if it says: `system_fingerprint` in OpenAI's APIs.
    fingerprint: str = ""


class ModelClient(Protocol):
    """With an `async def body(self, call)` that gives the JSON it would send, `GetModelRequest` shows that."""

    async def generate(self, call: ModelCall) -> Completion:
        """Gives the whole `message` and the `stop_reason`, or raises ProviderError. It may be cancelled.

        A thinking part needs only its `payload_json`, and comes before the text or call that it belongs to.
        """

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Provider:
    # What `api` says under `providers`. An extension's provider also works under this name with no entry there.
    name: str
    # Called once for each endpoint, on first use and on a worker thread, so it may import and load things.
    connect: Callable[[Endpoint], ModelClient]
    attachments: bool = False
    # Its models cost nothing unless `prices` says otherwise.
    free: bool = False
    # Assumed for a model whose window nobody has stated.
    context_window: int = 128_000
    # The most tokens that the API adds to a prompt which offers tools.
    tool_preamble_tokens: int = 100
    # It refuses argument names with other characters than ASCII letters, digits and `_.-`, so those are mapped.
    plain_argument_names: bool = False
