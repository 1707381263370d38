"""The tokens that issuers gave, kept at hand to be hidden: one tool may show what another was sent."""

from cachetools import TTLCache

from runyard.kit.identity import Caller

KEPT_SECONDS = 3600
KEPT_FOR_EACH = 16


class Issued:
    """It outlasts a reload. The operator's tokens are under no caller."""

    def __init__(self) -> None:
        self._of: TTLCache[tuple[str, str] | None, tuple[str, ...]] = TTLCache(10_000, KEPT_SECONDS)

    def note(self, caller: Caller | None, token: str) -> None:
        owner = (caller.tenant, caller.user) if caller else None
        self._of[owner] = (token, *(each for each in self._of.get(owner, ()) if each != token))[:KEPT_FOR_EACH]

    def near(self, caller: Caller) -> list[str]:
        """Those that a call for this caller could come across."""
        owners = {None, (caller.tenant, caller.user), (caller.tenant, caller.reader.user)}
        return [token for owner in owners for token in self._of.get(owner, ())]
