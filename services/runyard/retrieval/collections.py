"""Collections and their documents: who may read which, listing and sharing."""

import json
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Select, bindparam, exists, func, select, true
from sqlalchemy.exc import IntegrityError

from runyard.ext.text import suggest
from runyard.kit.audit import audit
from runyard.kit.errors import AlreadyExists, InvalidArgument, NotFound
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.sql import Database, Record
from runyard.kit.sql.paging import fetch_page
from runyard.retrieval.tables import collections, documents
from runyard.v1 import retrieval_pb2 as pb

RESERVED = "@"
_IN_COLLECTION = documents.c.collection_id == collections.c.id
_IN_TENANT = collections.c.tenant == bindparam("tenant")
_FOUND = select(collections, exists().where(_IN_COLLECTION).label("filled"))
_UNRESERVED = func.substr(collections.c.name, 1, 1) != RESERVED
_SHARED = collections.c.shared == true()
READABLE = _FOUND.where(_IN_TENANT, collections.c.user_id == bindparam("user"), _UNRESERVED).union(
    _FOUND.where(_IN_TENANT, _SHARED)
)
NAMED = _FOUND.where(collections.c.id.in_(bindparam("ids", expanding=True))).union(
    _FOUND.where(_IN_TENANT, _SHARED, collections.c.name.in_(bindparam("names", expanding=True)))
)
COUNTED: Select[*tuple[Any, ...]] = select(
    collections,
    select(func.count()).where(_IN_COLLECTION).scalar_subquery().label("documents"),
    select(func.coalesce(func.sum(documents.c.chunks), 0)).where(_IN_COLLECTION).scalar_subquery().label("chunks"),
)


@dataclass(frozen=True)
class Place:
    """One user's collection, which need not exist yet."""

    tenant: str
    user: str
    name: str

    @classmethod
    def of(cls, caller: Caller, user: str, name: str) -> "Place":
        if name.startswith(RESERVED) and not caller.mesh:
            raise InvalidArgument("RESERVED_NAME", f"{name!r}: names that start with {RESERVED} are kept for Runyard")
        return cls(caller.tenant, caller.subject(user), name)

    @property
    def id(self) -> str:
        return derived_id("col", self.tenant, self.user, self.name)

    def missing(self) -> NotFound:
        # The same whether or not someone else has one, so that it tells nothing of theirs.
        hint = "another user's can be searched only after `runyard collections share`"
        return NotFound("COLLECTION_NOT_FOUND", f"no collection {self.name!r}; {hint}")

    def audit(self, connection: Connection, caller: Caller, action: str, **details: str | bool) -> None:
        """A reserved collection's changes are audited by the service that keeps it."""
        if not self.name.startswith(RESERVED):
            audit(connection, caller, action, self.name, owner=self.user, **details)


def document_of(collection: str, row: Record) -> pb.Document:
    document = pb.Document(
        collection=collection,
        name=row.name,
        size_bytes=row.size_bytes,
        sha256=row.sha256,
        chunks=row.chunks,
        metadata=json.loads(row.metadata_json),
    )
    document.update_time.FromMicroseconds(round(row.updated_at * 1e6))
    return document


def _collection_of(row: Record) -> pb.Collection:
    return pb.Collection(
        name=row.name, user=row.user_id, shared=row.shared, documents=row.documents, chunks=int(row.chunks)
    )


class Collections:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def readable(self, caller: Caller, user: str) -> list[Record]:
        return [*await self._database.fetch(READABLE, {"tenant": caller.tenant, "user": caller.subject(user)})]

    async def resolve(
        self, caller: Caller, user: str, names: list[str], optional: Container[str] = (), prefer_shared: bool = False
    ) -> list[Record]:
        """Each name is the user's own collection or a shared one. A reserved one may be missing."""
        places = [Place.of(caller, user, name) for name in names]
        wanted = {"tenant": caller.tenant, "ids": [place.id for place in places], "names": names}
        rows = await self._database.fetch(NAMED, wanted)
        own = caller.subject(user)
        found = {
            row.name: row for row in sorted(rows, key=lambda row: row.shared if prefer_shared else row.user_id == own)
        }
        for place in places:
            if place.name not in found and place.name not in optional and not place.name.startswith(RESERVED):
                raise place.missing()
        return list(found.values())

    async def serves_agents(self, place: Place) -> bool:
        """Whether this is what an agent's definition means by its name, for its owner at least."""
        rows = await self._database.fetch(NAMED, {"tenant": place.tenant, "ids": [place.id], "names": [place.name]})
        return [row.id for row in rows] == [place.id] and not place.name.startswith(RESERVED)

    async def check(self, caller: Caller, names: Sequence[str], remote: Iterable[str]) -> pb.CheckCollectionsResponse:
        """`remote` collections serve every user, as shared ones do."""
        known = select(collections.c.name, collections.c.shared).where(
            collections.c.tenant == caller.tenant, _UNRESERVED
        )
        rows = await self._database.fetch(known.distinct())
        shared, held = {*remote, *(row.name for row in rows if row.shared)}, {row.name for row in rows}
        # What other users call their own collections is no hint for an author.
        response, hints = pb.CheckCollectionsResponse(), shared | held if caller.is_admin else shared
        for name in set(names) - shared:
            if name in held:
                response.unshared[name] = (
                    f"{name!r} is not shared, so runs fail for users with no collection of that name; "
                    f"to share it: runyard collections share {name}"
                )
            else:
                response.missing[name] = f"no collection {name!r}{suggest(name, hints) or '; ingest it first'}"
        return response

    async def list_collections(self, request: pb.ListCollectionsRequest, caller: Caller) -> pb.ListCollectionsResponse:
        own = collections.c.user_id == caller.subject(request.user)
        query = COUNTED.where(collections.c.tenant == caller.tenant, own | _SHARED, _UNRESERVED)
        rows, token = await fetch_page(self._database, query, [collections.c.name, collections.c.user_id], request)
        return pb.ListCollectionsResponse(collections=map(_collection_of, rows), next_page_token=token)

    async def list_documents(self, request: pb.ListDocumentsRequest, caller: Caller) -> pb.ListDocumentsResponse:
        found = await self.resolve(caller, request.user, [request.collection])
        query = select(documents).where(documents.c.collection_id == (found[0].id if found else ""))
        rows, token = await fetch_page(self._database, query, [documents.c.name], request)
        listed = [document_of(request.collection, row) for row in rows]
        return pb.ListDocumentsResponse(documents=listed, next_page_token=token)

    async def share(self, request: pb.ShareCollectionRequest, caller: Caller) -> pb.Collection:
        place = Place.of(caller, request.user, request.collection)
        this = (collections.c.id == place.id) & _UNRESERVED

        def share(connection: Connection) -> pb.Collection:
            if not connection.execute(collections.update().where(this).values(shared=request.shared)).rowcount:
                raise place.missing()
            place.audit(connection, caller, "collection.share", shared=request.shared)
            return _collection_of(connection.execute(COUNTED.where(this)).one())

        try:
            return await self._database.transact(share)
        except IntegrityError:
            raise AlreadyExists("NAME_SHARED", f"another user's collection {place.name!r} is already shared") from None
