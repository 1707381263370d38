"""The tokens that a run is given for its tools. They are sealed in rows of their own, apart from its log."""

import re
from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, bindparam, select

from runyard.kit.errors import InvalidArgument
from runyard.kit.sealing import Keyring
from runyard.kit.sql import Record, upsert
from runyard.orchestrator.engine.waits import lock_run
from runyard.orchestrator.steps.tables import run_tokens

MAX_TOKEN_LENGTH = 16_384
_TOKEN = re.compile(rf"\s*(?:bearer +)?([!-~]{{1,{MAX_TOKEN_LENGTH}}})\s*", re.IGNORECASE | re.ASCII)
_row = run_tokens.c
_OF_RUN = select(run_tokens).where(_row.run_id == bindparam("run"))
_FORGET = run_tokens.delete().where(_row.run_id == bindparam("run"))


def token_in(value: object, field: str) -> str:
    """As it may have been pasted, with `Bearer` or a line break. A refusal never quotes it."""
    if isinstance(value, str) and (found := _TOKEN.fullmatch(value)):
        return found[1]
    problem = f"a token is a string of 1 to {MAX_TOKEN_LENGTH} ASCII characters, with no spaces"
    raise InvalidArgument("BAD_TOKEN", f"{field}: {problem}", fields={field: problem})


class RunTokens:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring, self._database = keyring, keyring.database

    def keep(self, connection: Connection, run_id: str, tokens: Mapping[str, str], *, only_new: bool = False) -> None:
        """A run that has ended takes none. With `only_new`, a token that it already has stays refused if it was."""
        if not tokens or (run := lock_run(connection, run_id)) is None or run.ended_at is not None:
            return
        rows = connection.execute(_OF_RUN, {"run": run_id}).all() if only_new else ()
        held = {r.credential: self._keyring.unseal_in(connection, r.sealed_token, run_id, r.credential) for r in rows}
        for name, token in tokens.items():
            if held.get(name) != token.encode():
                values = {
                    "sealed_token": self._keyring.seal(connection, token.encode(), run_id, name),
                    "refused": False,
                }
                insert = upsert(run_tokens).values(run_id=run_id, credential=name, **values)
                connection.execute(insert.on_conflict_do_update(index_elements=["run_id", "credential"], set_=values))

    async def rows(self, run_id: str) -> Sequence[Record]:
        return await self._database.fetch(_OF_RUN, {"run": run_id})

    async def unsealed(self, rows: Sequence[Record]) -> dict[str, str]:
        """One that was refused is under a name that no credential can have, so it is hidden but not sent again."""
        tokens = {}
        for row in rows:
            token = await self._keyring.unseal(row.sealed_token, row.run_id, row.credential)
            tokens[f"refused:{row.credential}" if row.refused else row.credential] = token.decode()
        return tokens

    async def mark_refused(self, row: Record) -> None:
        """Unless another has taken its place since it was read."""
        same = _row.run_id == row.run_id, _row.credential == row.credential, _row.sealed_token == row.sealed_token
        await self._database.execute(run_tokens.update().where(*same).values(refused=True))

    def forget(self, connection: Connection, run_id: str) -> None:
        connection.execute(_FORGET, {"run": run_id})
