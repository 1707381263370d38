"""Carries a call's events to its caller, merging text on the way."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from runyard.ext.text import clean
from runyard.kit.sharing import offload
from runyard.v1.router_pb2 import GenerateResponse

if TYPE_CHECKING:
    from runyard.router.pii import Redactor

# Twenty updates a second still read as a flow, and each costs two gRPC messages.
MERGE_SECONDS = 0.05
HIDDEN_CHECK_SECONDS = 0.05
# Less hidden output than this is not worth a message.
LEAST_HIDDEN_TOKENS = 64


class Outbox:
    """The provider is read by one task and the caller written to by another, so that neither holds up the other."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[GenerateResponse | None] = asyncio.Queue()

    def send(self, event: GenerateResponse | None) -> None:
        """None ends the stream."""
        self._events.put_nowait(event)

    async def __aiter__(self) -> AsyncIterator[GenerateResponse]:
        while event := await self._events.get():
            yield event


class HiddenOutput:
    """Tells the caller how much output it is not being shown, each time that has doubled."""

    def __init__(self, outbox: Outbox, tokens: Callable[[], int]) -> None:
        self._outbox, self._tokens, self._next_report = outbox, tokens, LEAST_HIDDEN_TOKENS
        self._check()

    def _check(self) -> None:
        if (tokens := self._tokens()) >= self._next_report:
            self._outbox.send(GenerateResponse(hidden_output_tokens=tokens))
            self._next_report = 2 * tokens
        self._timer = asyncio.get_running_loop().call_later(HIDDEN_CHECK_SECONDS, self._check)

    def close(self) -> None:
        self._timer.cancel()


class LiveText:
    """One attempt's text. The first piece leaves at once, and later ones wait a moment for company."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._waiting = ""
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self.characters = 0
        self.first_sent_at: float | None = None

    def write(self, piece: str) -> None:
        self._waiting += piece
        if self._timer is None and not self._closed:
            if not self.characters:
                self._flush()
            else:
                # All streams send on the same beat, and so share their wake-ups and packets.
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(MERGE_SECONDS - loop.time() % MERGE_SECONDS, self._flush)

    def _flush(self) -> None:
        text, self._waiting, self._timer = self._waiting, "", None
        if "\ud800" <= text[-1:] < "\udc00" and not self._closed:  # The other half of the pair is still to come.
            text, self._waiting = text[:-1], text[-1]
        self.characters += len(text)
        self._send(clean(text))

    def _send(self, text: str) -> None:
        if text:
            self.first_sent_at = self.first_sent_at or time.monotonic()
            self._outbox.send(GenerateResponse(text=text))

    async def finish(self) -> None:
        """Sends the rest of a whole answer."""
        self.close()

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        self._flush()


class MaskedText(LiveText):
    """Searches for personal data on a thread, since text that is dense with numbers can take seconds."""

    def __init__(self, outbox: Outbox, redactor: "Redactor") -> None:
        super().__init__(outbox)
        self._redactor = redactor
        self._unmasked: asyncio.Queue[str | None] = asyncio.Queue()
        self._masking = asyncio.create_task(self._mask())

    def _send(self, text: str) -> None:
        self._unmasked.put_nowait(text)

    async def _mask(self) -> None:
        while (text := await self._unmasked.get()) is not None:
            super()._send(await offload(self._redactor.mask, text))
        super()._send(await offload(self._redactor.flush))

    async def finish(self) -> None:
        super().close()
        self._unmasked.put_nowait(None)
        await self._masking

    def close(self) -> None:
        """What the redactor holds back may be half of a secret, so it leaves only with a whole answer."""
        super().close()
        self._masking.cancel()
