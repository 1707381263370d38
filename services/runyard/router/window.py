"""Fits a request to a model's context window. It is the last resort: a run summarises before it comes to this."""

from bisect import bisect_left

from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.kit.tokens import estimate_input, estimate_message
from runyard.v1.message_pb2 import SPEAKER_USER, Message, Part
from runyard.v1.router_pb2 import GenerateRequest, Shortening

SHORTENED = "\n[shortened to fit the model's context window]\n"
# No result or reference is cut to less.
LEAST_BYTES = 350
# A result that takes more than this share of the room is cut before any smaller one is touched.
FAIR_SHARE = 1 / 4


def fit(request: GenerateRequest, room: int) -> tuple[GenerateRequest, Shortening | None] | None:
    """Shortens the largest results and references, then the oldest. None if the request cannot be made to fit.

    Earlier turns are dropped only if what was said in them would not fit beside the shortest of results.
    """
    if (before := estimate_input(request)) <= room:
        return request, None
    fair = max(int(room * FAIR_SHARE * BYTES_PER_TOKEN), LEAST_BYTES)
    dropped = _messages_to_drop(request, before - room, fair)
    fitted = GenerateRequest()
    fitted.CopyFrom(request)
    del fitted.messages[:dropped]
    parts = [part for message in fitted.messages for part in message.parts]
    sizes = [len(_data_of(part)) for part in parts]
    # Each message's estimate is rounded by itself.
    excess = (estimate_input(fitted) - room + len(fitted.messages)) * BYTES_PER_TOKEN
    allowed = _allot(sizes, excess, fair)
    for part, size, keep in zip(parts, sizes, allowed, strict=True):
        if keep < size:
            _shorten(part, keep)
    if (after := estimate_input(fitted)) > room:
        return None
    shortened = sum(keep < size for size, keep in zip(sizes, allowed, strict=True))
    return fitted, Shortening(
        shortened_parts=shortened, dropped_messages=dropped, tokens_before=before, tokens_after=after
    )


def _messages_to_drop(request: GenerateRequest, excess: int, fair: int) -> int:
    messages = request.messages
    spare = [_spare_tokens(message) for message in messages]
    if (excess := excess - sum(spare)) <= 0:
        return 0
    # Since turns must go anyway, enough go for the newest results to be of use.
    excess += min(spare[-1], fair // BYTES_PER_TOKEN)
    dropped, history = 0, min(request.history_length, len(messages) - 1)
    # A turn runs from one user message to the next, so no call is parted from its result.
    while dropped < history and (excess > 0 or messages[dropped].speaker != SPEAKER_USER):
        excess -= estimate_message(messages[dropped]) - spare[dropped]
        dropped += 1
    return dropped


def _spare_tokens(message: Message) -> int:
    return sum(max(0, len(_data_of(part)) - LEAST_BYTES) for part in message.parts) // BYTES_PER_TOKEN


def _allot(sizes: list[int], excess: int, fair: int) -> list[int]:
    """How many bytes each part keeps, so that `excess` bytes go."""

    def frees_too_little(cap: int) -> bool:
        return sum(size - cap for size in sizes if size > cap) < excess

    caps = range(fair, max(sizes, default=0) + 1)
    cap = fair + max(0, bisect_left(caps, True, key=frees_too_little) - 1)
    allowed = [min(size, cap) for size in sizes]
    excess -= sum(sizes) - sum(allowed)
    for position, size in enumerate(allowed):
        cut = max(0, min(excess, size - LEAST_BYTES))
        allowed[position], excess = size - cut, excess - cut
    return allowed


def _data_of(part: Part) -> bytes:
    return (part.tool_result.result or part.reference.text).encode()


def _shorten(part: Part, size: int) -> None:
    """Keeps both ends, since totals, errors and conclusions come last."""
    data, kept = _data_of(part), size - len(SHORTENED)
    tail = kept // 4
    text = data[: kept - tail].decode(errors="ignore") + SHORTENED + data[-tail:].decode(errors="ignore")
    if part.HasField("reference"):
        part.reference.text = text
    else:
        part.tool_result.result = text
