"""Parses documents in child processes, so that a bad file can harm only its own upload."""

import asyncio
import signal
import time
from collections.abc import Callable
from typing import IO

from runyard.kit.errors import InvalidArgument
from runyard.kit.secret_patterns import is_secret_file
from runyard.kit.settings.retrieval import Parsing
from runyard.retrieval import formats
from runyard.retrieval.child import Child, ChildDied
from runyard.v1.message_pb2 import Hit

IDLE_SECONDS = 30
# Plain text this short is safe to read here, so a memory never waits behind a PDF.
SHORT_TEXT_BYTES = 16 * 1024


def refusal(name: str, reason: str, cause: str) -> InvalidArgument:
    advice = "; to index it anyway, set allow_secrets (--allow-secrets)" if reason == "SECRET_FOUND" else ""
    return InvalidArgument(reason, f"{name}: {cause}{advice}")


def check_name(name: str, secrets: formats.Secrets) -> None:
    if secrets == "refuse" and is_secret_file(name):
        raise refusal(name, "SECRET_FOUND", "files of this name hold keys or passwords")
    if (extension := formats.extension_of(name)) not in formats.READERS:
        known = " ".join(each for each in formats.READERS if each and each not in formats.SOURCE_CODE.split())
        raise refusal(
            name, "UNSUPPORTED_FORMAT", f"{extension} is not a supported format; these are: {known} and source code"
        )


class Parser:
    def __init__(self, settings: Parsing, max_unpacked_bytes: int) -> None:
        self._settings, self._max_unpacked = settings, max_unpacked_bytes
        self._children = [Child() for _ in range(settings.workers)]
        # Last in, first out, so a second process starts only while the first is busy.
        self._free: asyncio.LifoQueue[Child] = asyncio.LifoQueue()
        for child in self._children:
            self._free.put_nowait(child)
        self._last_use = time.monotonic()

    async def parse(
        self, name: str, content: IO[bytes], size: int, secrets: formats.Secrets
    ) -> tuple[list[Hit], list[str]]:
        """The chunks and notices."""
        extension, settings = formats.extension_of(name), self._settings

        def load() -> formats.File:
            content.seek(0)
            return formats.File(name, content.read(), self._max_unpacked, secrets)

        try:
            if extension in ("", ".txt") and size <= SHORT_TEXT_BYTES:
                return await asyncio.to_thread(formats.read, load())
            return await self._parse_apart(load)
        except formats.Unreadable as error:
            raise refusal(name, *error.args) from None
        except (MemoryError, ChildDied) as error:
            if isinstance(error, ChildDied) and error.status == -signal.SIGALRM:
                cause = f"took more than {settings.seconds} seconds (parsing.seconds)"
            else:
                cause = f"crashed, or needed more than {settings.memory_bytes} bytes (parsing.memory_bytes)"
            raise refusal(name, "PARSER_FAILED", f"its parser {cause}") from None

    async def _parse_apart(self, load: Callable[[], formats.File]) -> tuple[list[Hit], list[str]]:
        child, settings = await self._free.get(), self._settings
        try:
            file = await asyncio.to_thread(load)
            return await child.call(formats.read_confined, file, settings.seconds, settings.memory_bytes)
        except (asyncio.CancelledError, MemoryError):
            child.kill()
            await child.stop()
            raise
        finally:
            self._last_use = time.monotonic()
            self._free.put_nowait(child)

    async def rest(self) -> None:
        """Gives back the memory of idle processes."""
        if self._free.qsize() == len(self._children) and time.monotonic() - self._last_use > IDLE_SECONDS:
            await self.close()

    async def close(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._children))
