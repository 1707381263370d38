"""What SIGHUP means to `runyard serve`: read the settings again."""

import asyncio
import logging
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from runyard.kit.errors import StartupError
from runyard.kit.settings import Settings, load_settings, settings_file

log = logging.getLogger(__name__)


class Hangups:
    """Make it before the settings are first read. A signal during the start is heeded once the process serves."""

    def __init__(self, config: Path | None) -> None:
        # If the file is deleted later, that is an error, and not a wish for the defaults.
        self._file = settings_file(config)
        self._on_terminal = sys.stderr.isatty()
        self._asked = asyncio.Event()
        signal.signal(signal.SIGHUP, lambda *_: self._asked.set())

    @contextmanager
    def heeded(self, reload: Callable[[Settings], Awaitable[list[str]]], stop: Callable[[], None]) -> Iterator[None]:
        async def heed() -> None:
            while True:
                await self._asked.wait()
                self._asked.clear()
                # The same signal says that the terminal was closed.
                if self._on_terminal and not sys.stderr.isatty():
                    return stop()
                await self._reload(reload)

        loop = asyncio.get_running_loop()
        # Not the loop's own handler, which would give way to the deadly default as the loop closes.
        signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(self._asked.set))
        heeding = asyncio.create_task(heed())
        try:
            yield
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            heeding.cancel()

    async def _reload(self, reload: Callable[[Settings], Awaitable[list[str]]]) -> None:
        self._file = settings_file(self._file)
        file = str(self._file or "the environment")
        try:
            need_restart = await reload(await asyncio.to_thread(self._read))
        except StartupError as error:
            cause = str(error) if str(error).startswith(file) else f"{file}: {error}"
            log.error("reload refused, and the old settings stay: %s", cause)
        except Exception:
            log.exception("reload failed, and the old settings stay: %s", file)
        else:
            if need_restart:
                log.warning("a restart is needed to change %s", ", ".join(need_restart))
            log.info("reloaded", extra={"file": file})

    def _read(self) -> Settings:
        if self._file and self._file.is_file() and not self._file.stat().st_size:
            raise StartupError("it is empty, as if it were still being written; for the defaults, write `{}`")
        return load_settings(self._file)
