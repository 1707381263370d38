"""What all tools that live on another server have in common."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from runyard.ext import ToolError
from runyard.ext.text import clean, suggest
from runyard.kit.errors import RunyardError
from runyard.kit.identity import Caller
from runyard.kit.node import Lifecycle
from runyard.kit.settings.core import Limits
from runyard.kit.settings.tool import RemoteTools, ServerTools
from runyard.tool.calls import Unauthorized
from runyard.tool.credentials import Credentials
from runyard.tool.entries import Entry, check_policy, policy_of
from runyard.tool.secrecy import Secrets

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
# The wait for a server that is already known to be down.
RECHECK_SECONDS = 5
MAX_PROBLEM_BYTES = 2000


@dataclass(frozen=True)
class Surroundings:
    lifecycle: Lifecycle
    limits: Limits
    secrets: Secrets
    credentials: Credentials
    # The process lives for one command, so it checks no server unasked.
    one_off: bool


class Remote(ABC):
    """Its constructor raises ValueError if the settings are at fault, and never touches the network."""

    origin: str
    # Its tools come from the server, not from the configuration alone.
    learns = True

    def __init__(self, surroundings: Surroundings, settings: RemoteTools) -> None:
        check_policy(settings)
        self.surroundings = surroundings
        # A tool's name, or `NAME.*` for all the tools under it.
        self.name = settings.name
        self.tenants = settings.tenants
        self.credential = settings.credential
        self.entries: dict[str, Entry] = {}
        # Tools that the server offers but that cannot be used, and why.
        self.refused: dict[str, str] = {}
        # Tools that the settings name but that the server does not offer, with a hint.
        self.absent: dict[str, str] = {}
        # What the last check found wrong.
        self.problem = ""
        # It shows its tools only to users, and none has yet been there to ask.
        self.locked = False
        self.checked_at = 0.0
        self._checking: dict[Caller | None, asyncio.Task[None]] = {}
        self._repeating: asyncio.Task[None] | None = None

    @abstractmethod
    async def refresh(self, granted: Mapping[str, str]) -> None:
        """Reaches the server and learns its tools, in bounded time. Raises ToolError with what is wrong."""

    def connect_seconds(self, timeout_seconds: float | None) -> float:
        """Well within a call's own time, since only until it connects is it certain that nothing was sent."""
        return min(CONNECT_SECONDS, (timeout_seconds or self.surroundings.limits.tool_seconds) / 2)

    def check_every(self, seconds: float) -> None:
        if not self.surroundings.one_off:
            self._repeating = self.surroundings.lifecycle.every(seconds, self.check)

    async def check(self, caller: Caller | None = None, token: str = "") -> None:
        caller = caller if self.credential else None
        if caller not in self._checking:
            self._checking[caller] = self.surroundings.lifecycle.spawn(self._check(caller, token))
        await asyncio.wait([self._checking[caller]], timeout=RECHECK_SECONDS if self.problem else None)

    async def _check(self, caller: Caller | None, token: str) -> None:
        granted: Mapping[str, str] = {}
        for_listing = partial(self.surroundings.credentials.for_listing, self.credential, caller, token)
        try:
            if self.credential and self.learns:
                granted = await for_listing({})
            try:
                await self.refresh(granted)
            except Unauthorized:
                if not (granted and (refreshed := await for_listing(granted))):
                    raise
                await self.refresh(granted := refreshed)
            self.problem, self.locked = "", False
        except (ToolError, RunyardError) as error:
            problem = self.surroundings.secrets.including(granted.values()).in_error(str(error), MAX_PROBLEM_BYTES)
            for_users = isinstance(error, Unauthorized) and self.surroundings.credentials.is_a_users(self.credential)
            self.locked = for_users and not self.entries
            if for_users:
                # Once one of them has been there, the tools stay as that user saw them.
                problem = "It shows its tools only to users, and none has signed in yet." if self.locked else ""
            if problem and problem != self.problem:
                log.warning("a tool's server cannot be used", extra={"tool": self.name, "problem": problem})
            self.problem = problem
        finally:
            self.checked_at = time.monotonic()
            del self._checking[caller]

    async def aclose(self) -> None:
        for task in filter(None, [self._repeating, *self._checking.values()]):
            task.cancel()


class Toolset(Remote):
    """A server with many tools, which appear under its name and may each have settings of their own."""

    # Where every call goes, if that is one place.
    address = ""

    def __init__(self, surroundings: Surroundings, settings: ServerTools) -> None:
        super().__init__(surroundings, settings)
        self.name = f"{settings.name}.*"
        self._shared = settings
        for own in settings.tools.values():
            check_policy(own)
            if "tenants" in own.model_fields_set:
                self.tenants = [*self.tenants, *own.tenants]

    def policy(self, own_name: str) -> dict[str, Any]:
        own = self._shared.tools.get(own_name)
        return policy_of(self._shared) | (policy_of(own, exclude_unset=True) if own else {})

    def offer(self, found: Sequence[tuple[str, Callable[[str, dict[str, Any]], Entry]]]) -> None:
        """Takes each tool's own name, and what makes its entry from its full name and policy or raises ValueError."""
        entries: dict[str, Entry] = {}
        refused, settings = {}, self._shared
        for own_name, make in found:
            name = clean(f"{settings.name}.{own_name}")
            try:
                if entries.pop(name, None) or name in refused:
                    raise ValueError("the server has two tools of this name")
                entries[name] = make(name, self.policy(own_name))
            except ValueError as error:
                refused[name] = clean(str(error))
        names = [name for name, _ in found]
        self.entries, self.refused = entries, refused
        self.absent = {
            f"{settings.name}.{name}": f"the server has no such tool{suggest(name, names)}"
            for name in settings.tools.keys() - names
        }
