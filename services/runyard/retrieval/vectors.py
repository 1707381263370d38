"""Turns text into vectors, and finds the index that they belong in."""

import asyncio
import logging
import secrets
from collections.abc import Mapping, Sequence

from sqlalchemy import bindparam, exists, select

from runyard.kit.errors import FailedPrecondition, Outage, StartupError
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings import Settings
from runyard.kit.sql import Database, upsert
from runyard.retrieval.stores import VectorStore
from runyard.retrieval.tables import documents, loose_revisions, vector_indexes
from runyard.v1.router_pb2 import EmbedRequest

log = logging.getLogger(__name__)

CHECK_SECONDS = 15
INDEX_OF_MODEL = select(vector_indexes.c.name).where(vector_indexes.c.model == bindparam("model"))


def tags_of(metadata: Mapping[str, str]) -> list[str]:
    """Hashed, so that any key or value is safe in any store's filter, and none can be read from it."""
    return [derived_id("tag", key, value) for key, value in metadata.items()]


class Vectors:
    def __init__(self, settings: Settings, database: Database, peers: Peers) -> None:
        self._settings, self._database, self._peers = settings, database, peers
        self._store: VectorStore | None = None
        # The index of the model that the router last used.
        self._latest = ""
        self._opening, self._creating = asyncio.Lock(), asyncio.Lock()

    async def store(self) -> VectorStore:
        async with self._opening:
            self._store = self._store or await asyncio.to_thread(self._open)
        await self._store.check()
        return self._store

    async def check_server(self) -> None:
        """A process must start while its stores are down. Their first use then checks again."""
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                await self.store()
        except (Outage, TimeoutError):
            log.warning("Qdrant's version could not be checked yet")
        except FailedPrecondition as error:
            raise StartupError(error.message) from None

    def _open(self) -> VectorStore:
        settings = self._settings
        if settings.qdrant_url:
            from runyard.retrieval.stores.qdrant import QdrantStore

            key = settings.qdrant_api_key
            return QdrantStore.at(settings.qdrant_url, key.get_secret_value() if key else None)
        if self._database.postgres:
            from runyard.retrieval.stores.pgvector import PgvectorStore

            return PgvectorStore(self._database)
        from runyard.retrieval.stores.edge import EdgeStore

        return EdgeStore(settings.data_dir / "vectors")

    async def embed(
        self, caller: Caller, texts: Sequence[str], *, redact_pii: bool, query: bool = False
    ) -> tuple[str, list[list[float]]]:
        """The name of the index for the router's present model, and a vector for each text."""
        peers = self._peers
        request = EmbedRequest(texts=texts, query=query, redact_pii=redact_pii)
        response = await peers.call(caller, peers.router.Embed, request)
        vectors = [list(embedding.values) for embedding in response.embeddings]
        self._latest = await self._index_for(response.model, len(vectors[0]))
        return self._latest, vectors

    async def _index_for(self, model: str, dimensions: int) -> str:
        """An index that has gone gets a new name, which tells its documents from those indexed since."""
        database, store, model = self._database, await self.store(), f"{model} x{dimensions}"
        while True:
            known = await database.fetch_one(INDEX_OF_MODEL, {"model": model})
            if known and await store.exists(known.name):
                return str(known.name)
            async with self._creating:
                if known != await database.fetch_one(INDEX_OF_MODEL, {"model": model}):
                    continue
                name = f"runyard_vectors_{secrets.token_hex(6)}"
                await store.create(name, dimensions)
                claim = upsert(vector_indexes).values(model=model, name=name)
                unclaimed = vector_indexes.c.name == (known.name if known else "")
                claim = claim.on_conflict_do_update(index_elements=["model"], set_={"name": name}, where=unclaimed)
                if await database.execute(claim.returning(vector_indexes.c.name)):
                    return name
                await store.drop(name)

    async def wipe_removed(self) -> None:
        for row in await self._database.fetch(select(vector_indexes.c.name)):
            if await (store := await self.store()).exists(row.name):
                await store.wipe_removed(row.name)

    async def drop_unused(self) -> None:
        """Drops the indexes of earlier models, once they hold nothing."""
        if self._latest:
            name = vector_indexes.c.name
            unused = [~exists().where(table.c.index_name == name) for table in (documents, loose_revisions)]
            forget = vector_indexes.delete().where(name != self._latest, *unused).returning(name)
            for row in await self._database.execute(forget):
                await (await self.store()).drop(row.name)

    async def close(self) -> None:
        if self._store:
            await self._store.close()
