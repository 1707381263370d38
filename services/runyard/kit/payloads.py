"""Stores any protobuf message with its long texts and bytes kept apart, once for each owner, by content hash.

A packed message is its wire form with those pieces cut out, behind a list of where each belongs. It starts with a
zero byte, which no protobuf message does, so a message that was stored whole needs no marker.
"""

import hashlib
import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar, cast

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message
from sqlalchemy import Column, Connection, LargeBinary, Table, Text, bindparam, delete, exists, select

from runyard.kit.errors import NotFound
from runyard.kit.sharing import Owner as Owner
from runyard.kit.sql import Database, metadata, upsert
from runyard.kit.wire import fields

M = TypeVar("M", bound=Message)
T = TypeVar("T")

# A shorter piece takes less room than a reference to it.
PIECE_BYTES = 256
# Pieces that come to less than this are not worth the statements that keep them.
WORTH_KEEPING_BYTES = 4096
DIGEST_BYTES = 20
KEYS_PER_STATEMENT = 500

_MARK = b"\0"
_HEADER = struct.Struct("<cI")  # The mark, and the number of cuts.
_CUT = struct.Struct(f"<I{DIGEST_BYTES}s")  # How many bytes stay between the cut before and this one, and its digest.
# No text can hold it, since it is not UTF-8.
_REFERENCE_MARK = b"\xffpayload"
_REFERENCE = re.compile(_REFERENCE_MARK + b".{%d}" % DIGEST_BYTES, re.DOTALL)

payloads = Table(
    "payloads",
    metadata,
    # Derived from the owner and the content, so a digest cannot reach another's payload.
    Column("key", LargeBinary, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
payload_holders = Table(
    "payload_holders",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("key", LargeBinary, primary_key=True, index=True),
    sqlite_with_rowid=False,
)

_named = payloads.c.key.in_(bindparam("keys", expanding=True))
_READ = select(payloads).where(_named)
_present = select(payloads.c.key).where(_named).order_by(payloads.c.key)
_PIN, _SEIZE = _present.with_for_update(read=True, key_share=True), _present.with_for_update()
# The update changes nothing. It locks a row that another transaction has just added.
_ADD = upsert(payloads).on_conflict_do_update(index_elements=["key"], set_={"data": payloads.c.data})
_HOLD = upsert(payload_holders).on_conflict_do_nothing()
_LET_GO = (
    delete(payload_holders)
    .where(payload_holders.c.holder.in_(bindparam("holders", expanding=True)))
    .returning(payload_holders.c.key)
)
_DROP_UNHELD = delete(payloads).where(_named, ~exists().where(payload_holders.c.key == payloads.c.key))


@dataclass(frozen=True, slots=True)
class Packed:
    """Store `data` in a row, and call `keep` in the same transaction if there are `payloads`."""

    data: bytes
    # By digest. None is one that it only refers to, which is stored already.
    payloads: Mapping[bytes, memoryview | bytes | None]
    whole_bytes: int


def reference_to(data: bytes) -> bytes:
    """It may stand in a field of bytes. Whoever keeps a message with it keeps the data too."""
    return _REFERENCE_MARK + _digest(data)


def pack(message: M, more: Iterable[M] = (), referred: Mapping[bytes, bytes] | None = None) -> Packed:
    """`more` is merged into the message. Serialising takes three times the size, so give a large one in parts.

    `referred` has, by reference, any data that is not stored yet.
    """
    whole = bytearray(message.SerializeToString())
    for part in more:
        whole += part.SerializeToString()
    wire = memoryview(whole)
    long_enough = len(wire) >= WORTH_KEEPING_BYTES
    spans = list(filter(None, fields(wire, cast(Descriptor, message.DESCRIPTOR), PIECE_BYTES))) if long_enough else []
    pieces: dict[bytes, memoryview | bytes | None] = {}
    if sum(end - start for start, end in spans) < WORTH_KEEPING_BYTES:
        data = bytes(whole)
    else:
        cuts, kept, position = [], [], 0
        for start, end in spans:
            pieces[digest := _digest(wire[start:end])] = wire[start:end]
            cuts.append(_CUT.pack(start - position, digest))
            kept.append(wire[position:start])
            position = end
        data = b"".join([_HEADER.pack(_MARK, len(cuts)), *cuts, *kept, wire[position:]])
    for reference in _REFERENCE.findall(data):
        pieces.setdefault(reference[-DIGEST_BYTES:], (referred or {}).get(reference))
    return Packed(data, pieces, len(wire))


def keep(connection: Connection, owner: Owner, holder: str, packed: Packed) -> None:
    """Keeps the payloads until `holder` is released. Those that the database already has are not sent."""
    pieces = {_key(owner, digest): piece for digest, piece in packed.payloads.items()}
    for keys in _batches(sorted(pieces)):
        present = set(connection.scalars(_PIN, {"keys": keys}))
        if missing := [{"key": key, "data": pieces[key]} for key in keys if key not in present and pieces[key]]:
            connection.execute(_ADD, missing)
        connection.execute(_HOLD, [{"holder": holder, "key": key} for key in keys])


def release(connection: Connection, holders: Iterable[str]) -> None:
    """Deletes the payloads that only these holders kept."""
    freed = {key for batch in _batches(holders) for key in connection.scalars(_LET_GO, {"holders": batch})}
    for keys in _batches(sorted(freed)):
        # Waiting for the locks in a statement of its own lets the next one see what a concurrent `keep` added.
        connection.execute(_SEIZE, {"keys": keys})
        connection.execute(_DROP_UNHELD, {"keys": keys})


async def unpack(database: Database, owner: Owner, kind: type[M], stored: Sequence[bytes]) -> list[M]:
    """Raises NotFound if a holder was released after its row was read."""
    pieces = await _read(database, owner, (digest for data in stored for _, digest in _cuts(data)))
    return [kind.FromString(_spliced(data, pieces)) for data in stored]


async def read(database: Database, owner: Owner, references: Sequence[bytes]) -> list[bytes]:
    digests = [reference[-DIGEST_BYTES:] for reference in references]
    pieces = await _read(database, owner, digests)
    return [pieces[digest] for digest in digests]


async def _read(database: Database, owner: Owner, wanted: Iterable[bytes]) -> dict[bytes, bytes]:
    digests = {_key(owner, digest): digest for digest in wanted}
    pieces: dict[bytes, bytes] = {}
    for keys in _batches(digests):
        pieces.update((digests[row.key], row.data) for row in await database.fetch(_READ, {"keys": keys}))
    if len(pieces) < len(digests):
        raise NotFound("DELETED", "this was deleted while it was being read")
    return pieces


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def _key(owner: Owner, digest: bytes) -> bytes:
    return hashlib.sha256(json.dumps(owner).encode() + digest).digest()[:DIGEST_BYTES]


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, KEYS_PER_STATEMENT)):
        yield batch


def _cuts(data: bytes) -> list[tuple[int, bytes]]:
    if not data.startswith(_MARK):
        return []
    _, count = _HEADER.unpack_from(data)
    return list(_CUT.iter_unpack(data[_HEADER.size : _HEADER.size + count * _CUT.size]))


def _spliced(data: bytes, pieces: Mapping[bytes, bytes]) -> bytes:
    if not (cuts := _cuts(data)):
        return data
    position, parts = _HEADER.size + len(cuts) * _CUT.size, []
    for length, digest in cuts:
        parts += [data[position : position + length], pieces[digest]]
        position += length
    return b"".join([*parts, data[position:]])
