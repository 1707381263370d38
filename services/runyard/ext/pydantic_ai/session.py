"""One pass of a pydantic-ai agent through a Runyard run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from runyard.ext import RunContext
from runyard.v1.message_pb2 import Message

if TYPE_CHECKING:
    from runyard.ext.pydantic_ai.functions import Function


@dataclass
class Session:
    run: RunContext
    # By their toolset's id and their own name.
    functions: Mapping[tuple[str, str], "Function"]
    # The conversation's earlier turns.
    history: Sequence[Message] = ()
    # The number of the last model step, and its text.
    step: int = 0
    said: str = ""
    # By the id of a call: its arguments as they were written, and as they were validated.
    arguments: dict[str, tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=dict)
    _uses: Counter[str] = field(default_factory=Counter)

    def next_step(self) -> str:
        self.step += 1
        self.arguments.clear()
        return str(self.step)

    def key(self, *about: str) -> str:
        """A step's key comes from what the step is about, so work that resumes in another order finds its own."""
        key = ".".join([str(self.step), *about])
        self._uses[key] += 1
        return key if self._uses[key] == 1 else f"{key}#{self._uses[key]}"


def as_json(value: object) -> Any:
    return to_jsonable_python(value, inf_nan_mode="null", bytes_mode="base64", fallback=str)


current: ContextVar[Session] = ContextVar("session")
