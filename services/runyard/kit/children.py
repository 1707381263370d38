"""Child processes that run functions which may hang, crash or hold the interpreter's lock."""

import asyncio
import os
import pickle
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, ParamSpec, TypeVar

from runyard.kit.sharing import Gate

P = ParamSpec("P")
T = TypeVar("T")
IDLE_SECONDS = 30


class ChildDied(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Child:
    """Runs one call at a time. The process starts on first use, and again after it has died."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "child")
        self._process: subprocess.Popen[bytes] | None = None

    async def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """The function must be importable. What it raises is raised here."""
        call = function, arguments, keywords
        result: T | Exception = await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, call)
        if isinstance(result, Exception):
            raise result
        return result

    def _exchange(self, call: object) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            # -P keeps the working folder off the import path. In its own session, Ctrl-C does not reach it.
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump(call, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            return ChildDied(process.returncode)

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                try:
                    process.communicate(timeout=5)
                except subprocess.TimeoutExpired:
                    process.kill()
            process.wait()

    async def stop(self) -> None:
        """Ends the process once the calls before this one are done."""
        await asyncio.get_running_loop().run_in_executor(self._thread, self._stop)

    def kill(self) -> None:
        if process := self._process:
            process.kill()


class Children:
    """`count` processes that callers share, and two more for newcomers."""

    def __init__(self, count: int) -> None:
        self._gate = Gate(count)
        self._all = [Child() for _ in range(count + 2)]
        # Last in, first out, so a second process starts only while the first is busy.
        self._free = dict.fromkeys(self._all, 0.0)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Child]:
        with await self._gate.enter():
            child, _ = self._free.popitem()
            try:
                yield child
            except (asyncio.CancelledError, MemoryError):
                child.kill()
                await child.stop()
                raise
            finally:
                self._free[child] = time.monotonic()

    async def rest(self) -> None:
        """Gives back the memory of idle processes."""
        idle = [child for child, since in self._free.items() if 0 < since < time.monotonic() - IDLE_SECONDS]
        await asyncio.gather(*(child.stop() for child in idle))

    async def close(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._all))


def _serve() -> None:
    """Answers until the parent closes the pipe or dies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not land among the replies.
    while True:
        function, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            result = error
        pickle.dump(result, replies)
        replies.flush()
        del arguments, result


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        _serve()
