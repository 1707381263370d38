"""Which version a conversation gets of an agent that is being rolled out."""

import random
from collections.abc import Mapping, Sequence

from sqlalchemy import select

from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.log import read_spec
from runyard.orchestrator.engine.tables import runs


class Placing:
    """Lives while one run is pinned, and reads nothing unless it meets a rollout.

    A conversation's version is the one that its last run pinned, so there is no other record to keep, or to erase.
    """

    def __init__(self, database: Database, caller: Caller, conversation_id: str, root: str) -> None:
        self._database, self._caller, self._conversation_id, self._root = database, caller, conversation_id, root
        self._earlier: Mapping[str, int] | None = None
        self._draw = 0.0

    async def versions(self, rollouts: Sequence[Record]) -> dict[str, int]:
        """Each row has an agent's `name`, `newest` and `stable_version`, and the `percent`."""
        if self._earlier is None:
            self._earlier, self._draw = await self._last_pinned(), self._drawn()
        chosen = {}
        for row in rollouts:
            had = self._earlier.get(row.name)
            # Whoever tried a version that has since been replaced goes on to try its replacement.
            tries_it = self._draw < row.percent if had is None else had > row.stable_version
            chosen[row.name] = row.newest if tries_it else row.stable_version
        return chosen

    def _drawn(self) -> float:
        """One draw serves a whole team, so that agents that are rolled out together stay together."""
        caller, conversation = self._caller, self._conversation_id
        # Two first runs of one conversation that arrive together must agree.
        seed = derived_id("draw", caller.tenant, caller.user, conversation) if conversation else None
        return random.Random(seed).random() * 100

    async def _last_pinned(self) -> Mapping[str, int]:
        if not self._conversation_id:
            return {}
        query = select(*runs.c["id", "tenant", "user_id"]).where(
            runs.c.tenant == self._caller.tenant,
            runs.c.user_id == self._caller.user,
            runs.c.conversation_id == self._conversation_id,
            # As an expression, so that SQLite cannot prefer the index of all the agent's runs.
            runs.c.agent + "" == self._root,
        )
        if (last := await self._database.fetch_one(query.order_by(runs.c.turn.desc()).limit(1))) is None:
            return {}
        pinned = (await read_spec(self._database, last)).agents
        # Where a team names one agent both ways, the bare name is the one that follows the rollout.
        return {pinned[key].name: pinned[key].version for key in sorted(pinned, key=lambda key: "@" not in key)}
