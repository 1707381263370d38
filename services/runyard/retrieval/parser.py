"""Parses documents in child processes, so that a bad file can harm only its own upload."""

import signal
from typing import IO

from runyard.kit.children import ChildDied, Children
from runyard.kit.errors import InvalidArgument
from runyard.kit.secret_patterns import is_secret_file
from runyard.kit.settings.retrieval import Parsing
from runyard.kit.sharing import offload
from runyard.retrieval import formats
from runyard.v1.message_pb2 import Hit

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
        self._children = Children(settings.workers)
        self.rest, self.close = self._children.rest, self._children.close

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
                return await offload(formats.read, load())
            async with self._children.turn() as child:
                file = await offload(load)
                return await child.call(formats.read_confined, file, settings.seconds, settings.memory_bytes)
        except formats.Unreadable as error:
            raise refusal(name, *error.args) from None
        except (MemoryError, ChildDied) as error:
            if isinstance(error, ChildDied) and error.status == -signal.SIGALRM:
                cause = f"took more than {settings.seconds} seconds (parsing.seconds)"
            else:
                cause = f"crashed, or needed more than {settings.memory_bytes} bytes (parsing.memory_bytes)"
            raise refusal(name, "PARSER_FAILED", f"its parser {cause}") from None
