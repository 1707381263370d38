"""Reads a provider's raw stream. The SDKs' own streams build a typed object for each chunk, at many times the cost."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, TypeAlias

import httpx2
import orjson

from runyard.ext import Endpoint, Fault, ModelCall, ProviderError
from runyard.ext.text import clean, dump_json
from runyard.kit.allocator import make_room_for
from runyard.router.providers.content import Content, Json
from runyard.router.providers.faults import classify
from runyard.v1.message_pb2 import Message, Part, Thinking, ToolCall
from runyard.v1.router_pb2 import Completion, StopReason

# Is given a body piece by piece, and gives the data of the events that each piece completes.
Framing: TypeAlias = Callable[[bytes], list[bytes]]

MAX_BODY_BYTES = 64 * 2**20
CONNECT_SECONDS = 10
# For a stream, whose silence the router times. aiohttp would set a new timer for every chunk.
STREAM_TIMEOUT = httpx2.Timeout(None, connect=CONNECT_SECONDS)
# A connection is reused only if its body is read to the end, which should come right after the last event.
LINGER_SECONDS = 0.25


def http_options(endpoint: Endpoint) -> Json:
    """For an SDK's aiohttp client: the default client's pool costs CPU for each open connection on every request."""
    return {
        # To aiohttp, 0 is no limit. A redirect would take the prompt and any custom headers elsewhere.
        "limits": httpx2.Limits(max_connections=0, keepalive_expiry=30),
        "follow_redirects": False,
        "timeout": httpx2.Timeout(endpoint.timeout_seconds, connect=CONNECT_SECONDS, pool=None),
    }


def sendable(body: Json) -> tuple[bytes | AsyncIterator[bytes], dict[str, str]]:
    """A request's content, and the headers that it needs. This empties the body."""
    content = Content(body)
    body.clear()  # It is one more copy of the prompt, and would be held for as long as the model takes.
    if content.is_one_piece:
        make_room_for(content.size)
        return content.whole(), {}

    async def pieces() -> AsyncIterator[bytes]:
        for piece in content:
            yield piece

    return pieces(), {"content-length": str(content.size)}


class StreamParser(ABC):
    """Builds one completion from an API's events."""

    def __init__(self, call: ModelCall) -> None:
        self.call = call
        # The API's last event has come.
        self.ended = False

    @abstractmethod
    def feed(self, event: Json) -> None: ...

    @abstractmethod
    def finish(self) -> Completion:
        """Raises ProviderError unless the answer is whole."""


class ServerSentEvents:
    def __init__(self) -> None:
        self._open_line = bytearray()
        self._data: list[bytes] = []

    def __call__(self, piece: bytes) -> list[bytes]:
        if b"\n" not in piece:
            self._open_line += piece
            return []
        *lines, rest = (bytes(self._open_line) + piece).split(b"\n")
        self._open_line[:] = rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif self._data and line in (b"", b"\r"):
                events.append(b"\n".join(self._data).strip())
                self._data.clear()
        return events


async def read_stream(response: httpx2.Response, parser: StreamParser, framing: Framing | None = None) -> Completion:
    # Decoding is two more layers for every chunk, and few streams are compressed.
    raw: Any = response.stream
    pieces = response.aiter_bytes() if "content-encoding" in response.headers else aiter(raw)
    try:
        await _feed(pieces, parser, framing or ServerSentEvents())
        with suppress(TimeoutError, httpx2.HTTPError):
            async with asyncio.timeout(LINGER_SECONDS):
                async for _ in pieces:
                    pass
        return parser.finish()
    except httpx2.HTTPError as error:
        raise ProviderError(Fault.UNAVAILABLE, f"its stream broke or fell silent: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ProviderError(Fault.UNAVAILABLE, "its stream is not what this `api` sends") from None
    finally:
        await response.aclose()


async def _feed(pieces: AsyncIterator[bytes], parser: StreamParser, framing: Framing) -> None:
    size = 0
    plain: list[bytes] | None = []
    async for piece in pieces:
        if (size := size + len(piece)) > MAX_BODY_BYTES:
            raise ProviderError(Fault.UNAVAILABLE, f"its stream is longer than {MAX_BODY_BYTES >> 20} MiB")
        if events := framing(piece):
            plain = None
            _dispatch(events, parser)
            if parser.ended:
                return
        elif plain is not None:
            plain.append(piece)
    # Some servers leave out the blank line after their last event, or send an error as plain JSON with status 200.
    with suppress(ValueError):
        _dispatch(framing(b"\n\n") or [b"".join(plain or ())], parser)


def _dispatch(events: list[bytes], parser: StreamParser) -> None:
    for data in events:
        if data == b"[DONE]":
            parser.ended = True
        elif data:
            try:
                event = orjson.loads(data)
            except ValueError:  # Unlike orjson, this takes half of a surrogate pair.
                event = json.loads(data)
            parser.feed(event)
            if event.get("error"):
                raise classify(None, event)


def unfinished() -> ProviderError:
    return ProviderError(Fault.UNAVAILABLE, "its stream ended before the answer did")


def count(value: object) -> int:
    """A token count, if it is a credible one."""
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**31 else 0


def text_part(text: str) -> Part:
    return Part(text=clean(text))


def thinking_part(payload: Json) -> Part:
    return Part(thinking=Thinking(payload_json=dump_json(payload)))


def call_part(call_id: object, tool: str | None, arguments: str) -> Part:
    return Part(
        tool_call=ToolCall(id=clean(str(call_id or "")), tool=clean(tool or ""), arguments_json=clean(arguments))
    )


def completion(parts: list[Part], stop_reason: StopReason.ValueType, refusal: str = "") -> Completion:
    return Completion(message=Message(parts=parts), stop_reason=stop_reason, refusal=clean(refusal))
