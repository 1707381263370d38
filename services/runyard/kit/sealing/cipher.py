"""The stored formats, all AES-256-GCM.

A sealed value is the data key's id, a digest of what the value belongs to, a nonce and the ciphertext. The first two
are authenticated with the rest, so a value can be sealed anew by one who does not know what it belongs to.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

ID_BYTES, DIGEST_BYTES, NONCE_BYTES, KEY_BYTES, TAG_BYTES = 8, 16, 12, 32, 16
HEADER_BYTES = ID_BYTES + DIGEST_BYTES
WRAP_BYTES = NONCE_BYTES + KEY_BYTES + TAG_BYTES
# A migration may run without the mesh secret. It leaves values readable under this id, for the next start to seal.
NO_KEY = bytes(ID_BYTES)


def owner_digest(belongs_to: Sequence[str]) -> bytes:
    return hashlib.sha256(json.dumps(list(belongs_to)).encode()).digest()[:DIGEST_BYTES]


def pieces(joined: bytes, size: int) -> list[bytes]:
    return [joined[start : start + size] for start in range(0, len(joined), size)]


def _encrypt(key: bytes, plain: bytes, context: bytes) -> bytes:
    nonce = secrets.token_bytes(NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plain, context)


def _decrypt(key: bytes, encrypted: bytes, context: bytes) -> bytes | None:
    with suppress(InvalidTag, ValueError):
        return AESGCM(key).decrypt(encrypted[:NONCE_BYTES], encrypted[NONCE_BYTES:], context)
    return None


@dataclass(frozen=True)
class DataKey:
    id: bytes
    material: bytes = field(repr=False)

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_bytes(ID_BYTES), secrets.token_bytes(KEY_BYTES))

    @classmethod
    def unwrap(cls, key_id: bytes, wraps: bytes, wrapping_keys: Iterable[bytes]) -> Self | None:
        """Any one of the keys may open any one of the wraps."""
        tries = (_decrypt(key, wrap, key_id) for key in wrapping_keys for wrap in pieces(wraps, WRAP_BYTES))
        return next((cls(key_id, material) for material in tries if material), None)

    def wrap(self, wrapping_keys: Iterable[bytes]) -> bytes:
        return b"".join(_encrypt(key, self.material, self.id) for key in wrapping_keys)

    def seal(self, plain: bytes, owner: bytes) -> bytes:
        return self.id + owner + _encrypt(self.material, plain, self.id + owner)

    def unseal(self, sealed: bytes, owner: bytes) -> bytes | None:
        """None if the value was altered, or belongs to another."""
        return _decrypt(self.material, sealed[HEADER_BYTES:], self.id + owner)
