"""All output passes through here, so text from models and documents never acts on the terminal."""

import os
import re
import sys

import typer

# Control characters, and the marks that reorder text.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def inert_json(text: str) -> str:
    """The same JSON value on one line that is safe to print."""
    return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", re.sub("[\t\r\n]", " ", text))


def one_line(text: str, width: int = 100) -> str:
    line = " ".join(text[: width * 20].split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def write(text: str = "", end: str = "\n") -> None:
    """A result, on standard output."""
    print(inert(text), end=end, flush=True)


def note(text: str, colour: str | None = None) -> None:
    """Anything else, on standard error."""
    text = inert(text)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        text = typer.style(text, fg=colour, dim=colour is None)
    print(text, file=sys.stderr, flush=True)


def complain(text: str) -> None:
    note(f"error: {text}", "red")


def interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> str:
    """Raises EOFError if no answer can come."""
    print(inert(question), end=" ", file=sys.stderr, flush=True)
    return input().strip()
