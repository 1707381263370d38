"""Changes documents atomically, although SQL and the vector index share no transaction.

A revision is loose while its chunks and vectors are written, and one transaction then makes it the document's and
makes the old one loose. Searches ignore loose revisions, and any replica can purge them, so a crash leaves no trace.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, literal, select

from runyard.kit.audit import audit
from runyard.kit.errors import Aborted, NotFound, Outage
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.node import Lifecycle
from runyard.kit.sharing import offload
from runyard.kit.sql import Database, Record, now, upsert
from runyard.retrieval import keywords
from runyard.retrieval.chunks import indexed_text
from runyard.retrieval.collections import Place
from runyard.retrieval.stores import Point
from runyard.retrieval.tables import chunks, collections, documents
from runyard.retrieval.tables import loose_revisions as loose
from runyard.retrieval.vectors import Vectors, tags_of
from runyard.v1.access_pb2 import ROLE_MEMBER
from runyard.v1.message_pb2 import Hit
from runyard.v1.retrieval_pb2 import DocumentHeader

EMBED_BATCH, PURGE_BATCH = 64, 500
# How long one batch may take, and how long a write that was given up may still land.
WRITER_SECONDS, GRACE_SECONDS = 600, 30

_HELD = (loose.c.revision == bindparam("held")) & (loose.c.expires_at > 0)
BEGIN = loose.insert().values(expires_at=now() + WRITER_SECONDS)
RENEW = loose.update().where(_HELD).values(expires_at=now() + bindparam("seconds"))
FINISH = loose.delete().where(_HELD)
# It also locks the row, so changes to one collection take turns.
LOCK_COLLECTION = upsert(collections).on_conflict_do_update(index_elements=["id"], set_={"name": collections.c.name})
_THE_DOCUMENT = (documents.c.collection_id == bindparam("collection_id")) & (documents.c.name == bindparam("name"))
DOCUMENT = select(documents).where(_THE_DOCUMENT)
ADD_DOCUMENT = documents.insert().returning(documents)


class Superseded(Aborted):
    def __init__(self, name: str) -> None:
        super().__init__("SUPERSEDED", f"{name}: it was changed or deleted while it was being indexed; try again")


def chunk_id(revision: str, number: int) -> str:
    return f"{revision}{number:06x}"


def revision_of(chunk: str) -> str:
    return chunk[:-6]


def _retire(connection: Connection, which: ColumnElement[bool]) -> int:
    """Deletes documents, leaving their revisions to be purged."""
    columns = (
        documents.c.revision,
        collections.c.tenant,
        collections.c.user_id,
        collections.c.id,
        documents.c.index_name,
    )
    retired = select(*columns, literal(0)).where(documents.c.collection_id == collections.c.id, which)
    connection.execute(loose.insert().from_select(loose.c.keys(), retired))
    return connection.execute(documents.delete().where(which)).rowcount


def _lock(connection: Connection, which: ColumnElement[bool]) -> Sequence[str]:
    return connection.scalars(select(collections.c.id).where(which).order_by(collections.c.id).with_for_update()).all()


def _drop_collections(connection: Connection, ids: Sequence[str]) -> None:
    for collection in ids:
        _retire(connection, documents.c.collection_id == collection)
        connection.execute(collections.delete().where(collections.c.id == collection))


class Revisions:
    def __init__(self, database: Database, vectors: Vectors, lifecycle: Lifecycle) -> None:
        self._database, self._vectors, self._lifecycle = database, vectors, lifecycle

    async def current(self, place: Place, name: str) -> Record | None:
        return await self._database.fetch_one(DOCUMENT, {"collection_id": place.id, "name": name})

    async def write(
        self,
        place: Place,
        header: DocumentHeader,
        passages: Sequence[Hit],
        facts: Mapping[str, Any],
        on_commit: Callable[[Connection, Record | None], None],
    ) -> Record:
        """Makes these passages the document. `on_commit` is given the row that they replace, and may refuse."""
        revision = new_id("").lstrip("_")
        key = {"collection_id": place.id, "name": header.name}

        def commit(connection: Connection) -> tuple[Record, bool]:
            collection = {"id": place.id, "tenant": place.tenant, "user_id": place.user, "name": place.name}
            connection.execute(LOCK_COLLECTION, {**collection, "shared": False})
            if not connection.execute(FINISH, {"held": revision}).rowcount:
                raise Superseded(header.name)
            old = connection.execute(DOCUMENT, key).first()
            on_commit(connection, old)
            if old:
                _retire(connection, documents.c.revision == old.revision)
            row = {**facts, **key, "revision": revision, "index_name": index, "chunks": len(passages)}
            return connection.execute(ADD_DOCUMENT, row).one(), old is not None

        index = ""
        try:
            for first in range(0, len(passages), EMBED_BATCH):
                batch = {
                    chunk_id(revision, n): hit for n, hit in enumerate(passages[first : first + EMBED_BATCH], first)
                }
                index = await self._stage(place, header, revision, batch, index)
            row, replaced = await self._database.transact(commit)
        except BaseException as error:
            self._lifecycle.spawn(self._abandon(revision, index if isinstance(error, Superseded) else ""))
            raise
        if replaced:
            await self._tidy(place)
        return row

    async def _stage(
        self, place: Place, header: DocumentHeader, revision: str, batch: dict[str, Hit], begun_in: str
    ) -> str:
        """Stores a batch of chunks and their vectors, and gives the index's name."""
        texts = [indexed_text(hit) for hit in batch.values()]
        owner = Caller(place.tenant, place.user, ROLE_MEMBER, place.user)
        index, vectors = await self._vectors.embed(owner, texts, redact_pii=header.redact_pii)
        if begun_in not in ("", index):
            raise Aborted("MODEL_CHANGED", f"{header.name}: the embedding model changed meanwhile; try again")
        rows = [{"id": id, "revision": revision, "hit": hit.SerializeToString()} for id, hit in batch.items()]

        def store(connection: Connection) -> None:
            if not begun_in:
                where = {"tenant": place.tenant, "user_id": place.user, "collection_id": place.id, "index_name": index}
                connection.execute(BEGIN, {"revision": revision, **where})
            elif not connection.execute(RENEW, {"held": revision, "seconds": WRITER_SECONDS}).rowcount:
                raise Superseded(header.name)
            connection.execute(chunks.insert(), rows)

        await self._database.transact(store)
        terms, tags = await offload(list, map(keywords.passage_terms, texts)), tags_of(header.metadata)
        points = [
            Point(id, place.id, revision, tags, vector, weights)
            for id, vector, weights in zip(batch, vectors, terms, strict=True)
        ]
        await (await self._vectors.store()).add(index, points)
        return index

    async def _abandon(self, revision: str, refused_in: str) -> None:
        with suppress(Outage):
            await self._database.execute(RENEW, {"held": revision, "seconds": GRACE_SECONDS})
            # Whoever took the revision away may have purged it before its last vectors landed.
            if refused_in:
                await (await self._vectors.store()).remove(refused_in, [revision])

    async def delete_document(self, caller: Caller, place: Place, name: str) -> None:
        def delete(connection: Connection) -> None:
            _lock(connection, collections.c.id == place.id)
            if not _retire(connection, (documents.c.collection_id == place.id) & (documents.c.name == name)):
                raise NotFound("DOCUMENT_NOT_FOUND", f"no document {name!r} in your collection {place.name!r}")
            place.audit(connection, caller, "document.delete", document=name)

        await self._database.transact(delete)
        await self._tidy(place)

    async def delete_collection(self, caller: Caller, place: Place) -> None:
        def delete(connection: Connection) -> None:
            if not (ids := _lock(connection, collections.c.id == place.id)):
                raise place.missing()
            connection.execute(loose.update().where(loose.c.collection_id == place.id).values(expires_at=0))
            _drop_collections(connection, ids)
            place.audit(connection, caller, "collection.delete")

        await self._database.transact(delete)
        await self._tidy(place)

    async def erase(self, caller: Caller, user: str) -> None:
        """Returns only once the vectors are gone too. It can be repeated."""
        loose_ones = (loose.c.tenant == caller.tenant) & (loose.c.user_id == user)
        owned = (collections.c.tenant == caller.tenant) & (collections.c.user_id == user)

        def erase(connection: Connection) -> None:
            if ids := _lock(connection, owned):
                _drop_collections(connection, ids)
                audit(connection, caller, "documents.erase", user, collections=len(ids))

        # Uploads are stopped first, so that none can add a collection afterwards.
        await self._database.execute(loose.update().where(loose_ones).values(expires_at=0))
        await self._database.transact(erase)
        await self._purge(loose_ones)
        await self._vectors.wipe_removed()

    async def sweep(self) -> None:
        """Purges what dead writers left, and what could not be purged at the time."""
        expired = loose.c.expires_at < now()
        if await self._database.fetch_one(select(loose.c.revision).where(expired).limit(1)):
            await self._database.execute(loose.update().where(expired).values(expires_at=0))
            await self._purge(expired)

    async def _tidy(self, place: Place) -> None:
        """The change is made, so an outage only leaves the purge to the sweep."""
        with suppress(Outage):
            await self._purge(loose.c.collection_id == place.id)

    async def _purge(self, which: ColumnElement[bool]) -> None:
        due = select(loose.c.revision, loose.c.index_name).where(which, loose.c.expires_at == 0).limit(PURGE_BATCH)
        while rows := await self._database.fetch(due):
            store, index = await self._vectors.store(), rows[0].index_name
            revisions = [row.revision for row in rows if row.index_name == index]
            if await store.exists(index):
                await store.remove(index, revisions)
            for table in (chunks, loose):
                await self._database.execute(table.delete().where(table.c.revision.in_(revisions)))
