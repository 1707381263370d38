"""A request made ready for one model."""

import zlib

from runyard.ext import Fault, ProviderError
from runyard.kit.messages import MEDIA_TYPES
from runyard.kit.tokens import MIN_OUTPUT_TOKENS, estimate_input, most_input
from runyard.router.models import Model
from runyard.router.portable import Portable
from runyard.router.prices import FREE
from runyard.router.providers.content import instructions_for
from runyard.router.window import fit
from runyard.v1.message_pb2 import SPEAKER_USER, Part, Usage
from runyard.v1.router_pb2 import Fitting, GenerateRequest, Shortening

# Under a limit every attempt needs a cap.
LIMITED_OUTPUT_TOKENS = 8192
CORRECTION = "Your last reply could not be read, and nothing was done: {}\nReply again, keeping to the schema exactly."


def reworded(request: GenerateRequest, fitting: Fitting) -> GenerateRequest:
    if not (fitting.schema_in_words or fitting.mistake):
        return request
    changed = GenerateRequest()
    changed.CopyFrom(request)
    if fitting.schema_in_words:
        changed.instructions, changed.output_schema_json = instructions_for(request, schema_sent=False), ""
    if fitting.mistake:
        changed.messages.add(speaker=SPEAKER_USER, parts=[Part(text=CORRECTION.format(fitting.mistake))])
    return changed


class Prepared(Portable):
    """Fitted to the model's window, with its output capped. Raises ProviderError if the model cannot take it."""

    def __init__(self, model: Model, original: GenerateRequest, *, limited: bool, room: int = 0) -> None:
        """`room` is for the input, where the provider has shown that its window is smaller than was thought."""
        fitted, self.shortening = _fitted(model, original, room)
        # Claude refuses the same names behind any gateway.
        plain_names = model.provider.plain_argument_names or "claude" in model.id.lower()
        super().__init__(fitted, model.endpoint.name, model.id, plain_argument_names=plain_names)
        _check_attachments(model, self.request)
        self.model = model
        self.request.ClearField("allowance")
        ceiling = model.limits.max_output_tokens
        cap = original.settings.max_output_tokens or (LIMITED_OUTPUT_TOKENS if limited else ceiling or 0)
        if cap and model.known_window:
            cap = min(cap, max(model.known_window - estimate_input(self.request), MIN_OUTPUT_TOKENS))
        self.request.settings.max_output_tokens = min(cap, ceiling or cap)

    def checksum(self) -> int:
        """Tells whether a request that is made again is the one that was sent."""
        checksum = zlib.crc32(ascii(self.model.endpoint.options).encode())
        head = {field.name: value for field, value in self.request.ListFields() if field.name != "messages"}
        # One by one, since serialising takes three times a message's size.
        for message in (GenerateRequest(**head), *self.request.messages):
            checksum = zlib.crc32(message.SerializeToString(deterministic=True), checksum)
        return checksum

    def worst_case(self) -> Usage:
        model, request = self.model, self.request
        bound = most_input(request) + (model.provider.tool_preamble_tokens if request.tools else 0)
        read = min(bound, model.known_window or bound)
        written = max(request.settings.max_output_tokens, MIN_OUTPUT_TOKENS)
        return Usage(input_tokens=read, output_tokens=written, cost_usd=(model.tariff or FREE).most(read, written))


def _fitted(model: Model, request: GenerateRequest, room: int) -> tuple[GenerateRequest, Shortening | None]:
    if fitted := fit(request, room or model.window - model.output_reserve(request.settings.max_output_tokens)):
        return fitted
    if not room and not model.known_window:
        return request, None  # The window was a guess, so the provider decides.
    size = f"about {estimate_input(request)} tokens"
    raise ProviderError(Fault.TOO_LONG, f"a request of {size} cannot be cut to its context window of {model.window}")


def _check_attachments(model: Model, request: GenerateRequest) -> None:
    parts = (part for message in request.messages for part in message.parts)
    for attachment in (part.attachment for part in parts if part.HasField("attachment")):
        if not (model.provider.attachments and model.limits.attachments):
            raise ProviderError(Fault.REJECTED, f"it cannot take attachments, such as {attachment.name!r}")
        if attachment.media_type not in MEDIA_TYPES:
            message = f"attachment {attachment.name!r} is {attachment.media_type}, not {' or '.join(MEDIA_TYPES)}"
            raise ProviderError(Fault.REJECTED, message)
