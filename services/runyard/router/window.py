"""Fits a request to a model's context window."""

from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.router.tokens import estimate_input, estimate_message
from runyard.v1.message_pb2 import SPEAKER_USER
from runyard.v1.router_pb2 import GenerateRequest

KEPT_BYTES = 300
SHORTENED = "\n[shortened to fit the model's context window]"


def fit(request: GenerateRequest, room: int) -> GenerateRequest | None:
    """Drops the oldest earlier turns, then shortens the oldest results and references. None if that is not enough."""
    excess = estimate_input(request) - room
    if excess <= 0:
        return request
    dropped, history = 0, min(request.history_length, len(request.messages) - 1)
    # A turn runs from one user message to the next, so no call is parted from its result.
    while dropped < history and (excess > 0 or request.messages[dropped].speaker != SPEAKER_USER):
        excess -= estimate_message(request.messages[dropped])
        dropped += 1
    fitted = GenerateRequest()
    fitted.CopyFrom(request)
    del fitted.messages[:dropped]
    for part in (part for message in fitted.messages for part in message.parts):
        if excess <= 0:
            break
        size = part.ByteSize()
        if part.HasField("tool_result"):
            part.tool_result.result = _shortened(part.tool_result.result, excess)
        elif part.HasField("reference"):
            part.reference.text = _shortened(part.reference.text, excess)
        excess -= (size - part.ByteSize()) // BYTES_PER_TOKEN
    return fitted if excess <= 0 else None


def _shortened(text: str, tokens: int) -> str:
    data = text.encode()
    keep = max(KEPT_BYTES, len(data) - tokens * BYTES_PER_TOKEN - len(SHORTENED))
    return text if keep + len(SHORTENED) >= len(data) else data[:keep].decode(errors="ignore") + SHORTENED
