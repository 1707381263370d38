"""What a process does with the data keys as it starts."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from runyard.kit.errors import Outage, StartupError
from runyard.kit.folder import MESH_SECRET_FILE, stored_secret
from runyard.kit.mesh_tokens import derive_key
from runyard.kit.sealing.cipher import KEY_BYTES, pieces
from runyard.kit.sealing.keyring import REAL_KEYS, Keyring, MissingSecret
from runyard.kit.sealing.rotation import retire_old_keys
from runyard.kit.settings import Settings
from runyard.kit.sql import Database, upsert
from runyard.kit.tables import data_keys, lasting_keys

PLACEHOLDERS = "pii"
_WRAPPING = "data keys"


async def open_keyring(database: Database, settings: Settings, *, visiting: bool = False) -> Keyring:
    """Wraps the data keys under this process's mesh secrets and no others, or stops the start if none opens them.

    A command that is `visiting` may be run with other settings than the servers have. It leaves the wraps as they
    are, and fails only when it needs a secret that it cannot unseal.
    """
    auth, file = settings.auth, settings.data_dir / MESH_SECRET_FILE
    configured = auth.mesh_secret.get_secret_value() if auth.mesh_secret else ""
    accepted = [secret.get_secret_value() for secret in auth.accepted_mesh_secrets if secret]
    held = [configured or stored_secret(file), *accepted]
    former = [stored_secret(file)] if configured and file.exists() else []
    # A generated secret is one machine's, while PostgreSQL may serve several, or containers that keep no files.
    # Those share a root key at most, so that opens the data keys too.
    fleeting = database.postgres and not configured
    root_key = [auth.admin_key.get_secret_value()] if auth.admin_key and database.postgres else []
    wrapping, opening = (held + root_key, former) if fleeting else (held, former + root_key)
    keyring = Keyring(database, _derived(_WRAPPING, wrapping), _derived(_WRAPPING, opening))
    keyring.placeholder_keys = _derived(PLACEHOLDERS, held + former)

    def settle(connection: Connection) -> None:
        keyring.newest(connection)
        # Starts take turns here. This lock, unlike a full one, lets others go on sealing.
        for row in connection.execute(REAL_KEYS.with_for_update(key_share=True)).all():
            wraps = keyring.open(row).wrap(keyring.wrapping_keys)
            if not visiting:
                connection.execute(data_keys.update().where(data_keys.c.id == row.id).values(wraps=wraps))
        keyring.placeholder_keys = _lasting(connection, keyring, keyring.placeholder_keys, extend=not fleeting)

    try:
        # No key is made under a secret that may not last, until something has to be sealed.
        if not fleeting or accepted or await database.fetch(REAL_KEYS if visiting else select(data_keys)):
            await database.transact(settle)
            await retire_old_keys(keyring)
    except MissingSecret as error:
        if not visiting:
            raise StartupError(error.message) from None
    except Outage as error:
        raise StartupError(error.message) from None
    return keyring


async def seal_migrated(database: Database, settings: Settings) -> None:
    """Seals what a migration left readable, if the mesh secret is at hand. Otherwise the next start does."""
    if settings.auth.mesh_secret or (settings.data_dir / MESH_SECRET_FILE).exists():
        await open_keyring(database, settings, visiting=True)


def _derived(purpose: str, secrets: Sequence[str]) -> list[bytes]:
    return [derive_key(purpose, secret) for secret in dict.fromkeys(secrets)]


def _lasting(connection: Connection, keyring: Keyring, derived: Sequence[bytes], *, extend: bool) -> list[bytes]:
    """Placeholder keys come from mesh secrets, and are stored so that they outlive them. The first stays first."""
    sealed = connection.scalar(select(lasting_keys.c.sealed_keys).where(lasting_keys.c.purpose == PLACEHOLDERS))
    stored = pieces(keyring.unseal_in(connection, sealed, PLACEHOLDERS), KEY_BYTES) if sealed else []
    keys = list(dict.fromkeys([*stored, *derived]))
    if keys != stored and (extend or not stored):
        values = {"sealed_keys": keyring.seal(connection, b"".join(keys), PLACEHOLDERS)}
        insert = upsert(lasting_keys).values(purpose=PLACEHOLDERS, **values)
        connection.execute(insert.on_conflict_do_update(index_elements=["purpose"], set_=values))
    return keys
