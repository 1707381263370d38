"""Reads what a person types while a run goes on, in the terminal's own line mode."""

import getpass
import os
import select
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from runyard.cli.terminal import inert

CHECK_SECONDS = 1


class Overtaken(Exception):
    """The question no longer stands."""


def ask_while(stands: Callable[[], bool], question: str) -> str:
    """Raises Overtaken once `stands` is false, and EOFError if no answer can come."""
    print(inert(question), end=" ", file=sys.stderr, flush=True)
    while not _typed(CHECK_SECONDS):
        if not stands():
            discard()
            print(file=sys.stderr)
            raise Overtaken
    return _read_line()


def discard() -> None:
    """Keys that were meant for something else must not answer the next question."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)


def ask_secret(question: str) -> str:
    return getpass.getpass(f"{inert(question)} ", sys.stderr).strip()


def edit(question: str, text: str) -> str:
    """Offers a line to change. `text` must be safe to print."""
    print(inert(question), file=sys.stderr, flush=True)
    try:
        import readline
    except ImportError:
        return input().strip()
    readline.set_startup_hook(lambda: readline.insert_text(text))
    try:
        return input().strip()
    finally:
        readline.set_startup_hook()


@contextmanager
def listening(take: Callable[[str], None]) -> Iterator[bool]:
    """Gives each line that is typed meanwhile to `take`, on a thread. Yields whether it does."""
    if _typed(0):
        # Lines that were typed or pasted ahead are for the next prompt, or for the shell.
        yield False
        return
    stopped, stop = os.pipe()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while stopped not in select.select([sys.stdin, stopped], [], [])[0] and _in_foreground():
                if line := _read_line():
                    take(line)

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    try:
        yield True
    finally:
        os.close(stop)
        thread.join()
        os.close(stopped)


def _typed(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _read_line() -> str:
    # A terminal gives one line for each read. Python's buffer would hide the rest from `select`.
    if not (line := os.read(sys.stdin.fileno(), 2**16)):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()


def _in_foreground() -> bool:
    """A background job that reads its terminal is stopped."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return True
