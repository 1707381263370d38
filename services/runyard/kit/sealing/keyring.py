"""Seals and unseals with the data keys in the database."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from runyard.kit.errors import FailedPrecondition
from runyard.kit.sealing.cipher import ID_BYTES, NO_KEY, DataKey, owner_digest
from runyard.kit.sql import Database, Record, upsert
from runyard.kit.tables import data_keys

REAL_KEYS = select(data_keys).where(data_keys.c.id != NO_KEY).order_by(data_keys.c.generation.desc())
# The lock keeps a rotation from retiring the key before what it seals is committed.
_NEWEST = REAL_KEYS.limit(1).with_for_update(read=True, key_share=True)
_BY_ID = REAL_KEYS.where(data_keys.c.id == bindparam("key_id"))


class MissingSecret(FailedPrecondition):
    def __init__(self) -> None:
        super().__init__(
            "MESH_SECRET_MISSING",
            "this database's secrets are sealed under another mesh secret. Give that one as auth.mesh_secret or in "
            "auth.accepted_mesh_secrets; if it was generated, it is the file mesh.secret in the data folder that "
            "was used with this database",
        )


class Keyring:
    """`belongs_to` names what a secret is for and whose it is. It unseals only under the same names."""

    def __init__(self, database: Database, wrapping_keys: Sequence[bytes], former_keys: Sequence[bytes] = ()) -> None:
        """The first wrapping key is the mesh secret's own. Former keys open a data key, but wrap none."""
        self.database = database
        self.wrapping_keys = wrapping_keys
        self._opening_keys = [*wrapping_keys, *former_keys]
        self._opened: dict[bytes, DataKey] = {}
        # The first makes PII placeholders. Stored ones may come from any.
        self.placeholder_keys: Sequence[bytes] = ()

    def seal(self, connection: Connection, secret: bytes, *belongs_to: str) -> bytes:
        """Store the result in this same transaction."""
        return self.newest(connection).seal(secret, owner_digest(belongs_to))

    async def unseal(self, sealed: bytes, *belongs_to: str) -> bytes:
        key_id = sealed[:ID_BYTES]
        key = self._opened.get(key_id) or self.open(await self.database.fetch_one(_BY_ID, {"key_id": key_id}))
        return _unsealed(key, sealed, belongs_to)

    def unseal_in(self, connection: Connection, sealed: bytes, *belongs_to: str) -> bytes:
        """The same as `unseal`, within a transaction."""
        key_id = sealed[:ID_BYTES]
        key = self._opened.get(key_id) or self.open(connection.execute(_BY_ID, {"key_id": key_id}).first())
        return _unsealed(key, sealed, belongs_to)

    def newest(self, connection: Connection) -> DataKey:
        """The key that seals, made now if there is none."""
        while (row := connection.execute(_NEWEST).first()) is None:
            if connection.execute(REAL_KEYS).first() is None:
                self.add_key(connection, 1)
        return self.open(row)

    def add_key(self, connection: Connection, generation: int) -> None:
        """Of processes that add a generation together, one wins and all use its key."""
        key = DataKey.new()
        row = {"generation": generation, "id": key.id, "wraps": key.wrap(self.wrapping_keys)}
        connection.execute(upsert(data_keys).values(row).on_conflict_do_nothing())

    def open(self, row: Record | None) -> DataKey:
        if row is None:
            raise FailedPrecondition("SEAL_BROKEN", "a stored secret's data key is gone; set the secret again")
        if (key := self._opened.get(row.id) or DataKey.unwrap(row.id, row.wraps, self._opening_keys)) is None:
            raise MissingSecret
        self._opened[row.id] = key
        return key

    async def keep_wrapped(self) -> None:
        """Wraps the keys under this process's mesh secret again, if a replica that lacks it has started since."""
        own = self.wrapping_keys[:1]
        for row in await self.database.fetch(REAL_KEYS):
            if DataKey.unwrap(row.id, row.wraps, own) is None:
                unchanged = data_keys.update().where(data_keys.c.id == row.id, data_keys.c.wraps == row.wraps)
                await self.database.execute(unchanged.values(wraps=row.wraps + self.open(row).wrap(own)))


def _unsealed(key: DataKey, sealed: bytes, belongs_to: Sequence[str]) -> bytes:
    if (secret := key.unseal(sealed, owner_digest(belongs_to))) is None:
        raise FailedPrecondition("SEAL_BROKEN", "a stored secret was altered, or moved from another row; set it again")
    return secret
