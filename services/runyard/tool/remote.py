"""What all tools that live on another server have in common."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from runyard.ext import ToolError
from runyard.ext.text import clean
from runyard.kit.node import Node
from runyard.tool.entries import Entry
from runyard.tool.secrecy import Secrets

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
# The wait for a server that is already known to be down.
RECHECK_SECONDS = 5


class Remote(ABC):
    """Its constructor raises ValueError if the settings are at fault, and never touches the network."""

    origin: str

    def __init__(self, node: Node, name: str, tenants: Sequence[str]) -> None:
        self.node = node
        # A tool's name, or `NAME.*` for all the tools under it.
        self.name = name
        self.tenants = tenants
        self.entries: dict[str, Entry] = {}
        # Tools that the server offers but that cannot be used, and why.
        self.refused: dict[str, str] = {}
        # Those of the refused that the settings name, but that the server does not offer.
        self.absent: set[str] = set()
        # What the last check found wrong.
        self.problem = ""
        self.checked_at = 0.0
        self._checking: asyncio.Task[None] | None = None

    @abstractmethod
    async def refresh(self) -> None:
        """Reaches the server and learns its tools, in bounded time. Raises ToolError with what is wrong."""

    def connect_seconds(self, timeout_seconds: float | None) -> float:
        """Well within a call's own time, since only until it connects is it certain that nothing was sent."""
        return min(CONNECT_SECONDS, (timeout_seconds or self.node.settings.limits.tool_seconds) / 2)

    async def check(self) -> None:
        if self._checking is None or self._checking.done():
            self._checking = self.node.lifecycle.spawn(self._check())
        await asyncio.wait([self._checking], timeout=RECHECK_SECONDS if self.problem else None)

    async def _check(self) -> None:
        try:
            await self.refresh()
            self.problem = ""
        except ToolError as error:
            problem = Secrets(self.node.settings.tools).hidden_in_error(clean(str(error)))
            if problem != self.problem:
                log.warning("a tool's server cannot be used", extra={"tool": self.name, "problem": problem})
            self.problem = problem
        self.checked_at = time.monotonic()

    async def aclose(self) -> None:
        if self._checking:
            self._checking.cancel()
