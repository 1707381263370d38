"""A Qdrant server."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qdrant_client import AsyncQdrantClient, models
from qdrant_client.common.client_exceptions import ResourceExhaustedResponse
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from runyard.kit.errors import FailedPrecondition, Outage
from runyard.retrieval.stores import Point, Query, Scores, VectorStore

# The first that can count a term's rarity within some of the points.
OLDEST_VERSION = (1, 19)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (ResponseHandlingException, ResourceExhaustedResponse) as error:
        raise Outage("STORE_UNAVAILABLE", f"Qdrant cannot be reached: {error}") from error
    except UnexpectedResponse as error:
        said = f"Qdrant answered {error.status_code} {error.reason_phrase}"
        if error.status_code in (400, 401, 403, 404, 422):
            raise FailedPrecondition("QDRANT_REFUSED", f"{said}; check qdrant_url and qdrant_api_key") from error
        raise Outage("STORE_UNAVAILABLE", said) from error


def _among(field: str, values: Sequence[str]) -> models.Condition:
    return models.FieldCondition(key=field, match=models.MatchAny(any=list(values)))


class QdrantStore(VectorStore):
    def __init__(self, client: AsyncQdrantClient) -> None:
        self._client, self._checked = client, False

    @classmethod
    def at(cls, url: str, api_key: str | None) -> "QdrantStore":
        # With no port, the client would add 6333 to a URL that names none.
        return cls(AsyncQdrantClient(url, port=None, api_key=api_key, timeout=30, check_compatibility=False))

    async def check(self) -> None:
        if self._checked:
            return
        with _translated():
            version = (await self._client.info()).version
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VERSION:
            needed = ".".join(map(str, OLDEST_VERSION))
            raise FailedPrecondition("QDRANT_TOO_OLD", f"qdrant_url is Qdrant {version}; {needed} or later is needed")
        self._checked = True

    async def exists(self, index: str) -> bool:
        with _translated():
            return await self._client.collection_exists(index)

    async def create(self, index: str, dimensions: int) -> None:
        with _translated():
            await self._client.create_collection(
                index,
                {"dense": models.VectorParams(size=dimensions, distance=models.Distance.COSINE)},
                {"terms": models.SparseVectorParams(modifier=models.Modifier.IDF)},
            )
            for field in ("collection", "revision", "tags"):
                kind = models.KeywordIndexParams(type=models.KeywordIndexType.KEYWORD, is_tenant=field == "collection")
                await self._client.create_payload_index(index, field, kind)

    async def drop(self, index: str) -> None:
        with _translated():
            await self._client.delete_collection(index)

    async def add(self, index: str, points: Sequence[Point]) -> None:
        def stored(point: Point) -> models.PointStruct:
            terms = models.SparseVector(indices=list(point.terms), values=list(point.terms.values()))
            return models.PointStruct(
                id=str(uuid.UUID(point.id)),
                vector={"dense": point.vector, "terms": terms},
                payload={"collection": point.collection, "revision": point.revision, "tags": list(point.tags)},
            )

        with _translated():
            await self._client.upsert(index, [stored(point) for point in points])

    async def remove(self, index: str, revisions: Sequence[str]) -> None:
        with _translated():
            await self._client.delete(index, models.Filter(must=[_among("revision", revisions)]))

    async def lacks(self, index: str, ids: Sequence[str]) -> set[str]:
        with _translated():
            held = await self._client.retrieve(index, [str(uuid.UUID(id)) for id in ids], with_payload=False)
        return set(ids) - {uuid.UUID(str(point.id)).hex for point in held}

    async def search(self, index: str, query: Query) -> tuple[Scores, Scores]:
        corpus = _among("collection", query.collections)
        scope = models.Filter(
            must=[corpus, *(_among("tags", [tag]) for tag in query.tags)],
            must_not=[_among("revision", query.without)] if query.without else None,
        )
        terms = models.SparseVector(indices=query.terms, values=[1.0] * len(query.terms))
        rarity = models.SearchParams(idf=models.IdfCorpusParams(corpus=models.Filter(must=[corpus])))
        requests = [
            models.QueryRequest(query=query.vector, using="dense", filter=scope, limit=query.limit),
            models.QueryRequest(query=terms, using="terms", filter=scope, limit=query.limit, params=rarity),
        ]
        with _translated():
            replies = await self._client.query_batch_points(index, requests)
        dense, keyword = ({uuid.UUID(str(point.id)).hex: point.score for point in reply.points} for reply in replies)
        return dense, keyword

    async def close(self) -> None:
        await self._client.close()
