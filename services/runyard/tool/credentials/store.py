"""What the OAuth client keeps for one user and credential, sealed: tokens, sign-ins under way and registrations.

The client's locks are inside these values, and it changes them only by comparing and setting. So one replica at a time
spends a refresh token, and the others use what that one stored.
"""

import time

from mcp.client.oauth import StoredTokens, StoreKey
from sqlalchemy import Connection, select

from runyard.kit.audit import audit
from runyard.kit.identity import Caller
from runyard.kit.sealing import Keyring
from runyard.kit.sql import upsert
from runyard.tool.tables import oauth_values

_row = oauth_values.c


class SealedStore:
    def __init__(self, keyring: Keyring, caller: Caller, credential: str, *, signing_in: bool = False) -> None:
        """Tokens that are stored while `signing_in` count as a new sign-in, and any others as a refresh."""
        self._keyring, self._caller, self._signing_in = keyring, caller, signing_in
        self._owner = {"tenant": caller.tenant, "user_id": caller.user, "credential": credential}
        self._theirs = [_row[column] == value for column, value in self._owner.items()]

    async def get(self, key: StoreKey, /) -> str | None:
        row = await self._keyring.database.fetch_one(select(oauth_values).where(*self._theirs, _row.key == str(key)))
        if row is None or (row.expires_at and row.expires_at <= time.time()):
            return None
        return (await self._keyring.unseal(row.sealed_value, "oauth", *self._owner.values(), str(key))).decode()

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        keyring, this = self._keyring, [*self._theirs, _row.key == str(key)]
        belongs_to = ("oauth", *self._owner.values(), str(key))

        def work(connection: Connection) -> bool:
            connection.execute(oauth_values.delete().where(*self._theirs, _row.expires_at <= time.time()))
            sealed = connection.scalar(select(_row.sealed_value).where(*this).with_for_update())
            if (keyring.unseal_in(connection, sealed, *belongs_to).decode() if sealed else None) != expected:
                return False
            if value is None:
                connection.execute(oauth_values.delete().where(*this))
                return True
            values: dict[str, object] = {"sealed_value": keyring.seal(connection, value.encode(), *belongs_to)}
            values["expires_at"] = ttl and time.time() + ttl
            if connects := self._signing_in and key.kind == "tokens":
                values["signed_in_at"] = time.time()
            new = upsert(oauth_values).values(**self._owner, key=str(key)).on_conflict_do_nothing()
            change = oauth_values.update().where(*this) if sealed else new
            stored = connection.scalar(change.values(values).returning(_row.key)) is not None
            if stored and connects:
                audit(connection, self._caller, "connection.create", self._owner["credential"])
            return stored

        return await keyring.database.transact(work)

    async def signed_in_at(self) -> float | None:
        times = select(_row.signed_in_at).where(*self._theirs, _row.signed_in_at.is_not(None))
        return max((row.signed_in_at for row in await self._keyring.database.fetch(times)), default=None)


async def access_tokens(keyring: Keyring, caller: Caller) -> list[str]:
    """Of all the user's connections, as they are stored. Nothing is refreshed."""
    theirs = _row.tenant == caller.tenant, _row.user_id == caller.user, _row.signed_in_at.is_not(None)
    found = []
    for row in await keyring.database.fetch(select(oauth_values).where(*theirs)):
        stored = await keyring.unseal(row.sealed_value, "oauth", row.tenant, row.user_id, row.credential, row.key)
        if tokens := StoredTokens.model_validate_json(stored).tokens:
            found.append(tokens.access_token)
    return found
