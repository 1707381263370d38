"""Hybrid search: meaning and keywords, fused, and checked against SQL."""

import json
from collections.abc import Sequence

from opentelemetry.metrics import Meter
from sqlalchemy import BindParameter, bindparam, exists, false, or_, select, true

from runyard.kit.errors import FailedPrecondition, InvalidArgument, Unavailable
from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings import Settings
from runyard.kit.sharing import offload
from runyard.kit.sql import Database, Record
from runyard.retrieval import keywords
from runyard.retrieval.chunks import indexed_text
from runyard.retrieval.collections import Collections
from runyard.retrieval.ragie import Ragie, RagieFailed
from runyard.retrieval.revisions import revision_of
from runyard.retrieval.stores import Query, Scores
from runyard.retrieval.tables import chunks, collections, documents, loose_revisions
from runyard.retrieval.vectors import Vectors, tags_of
from runyard.v1.message_pb2 import Hit
from runyard.v1.retrieval_pb2 import SearchRequest, SearchResponse
from runyard.v1.router_pb2 import RerankRequest

DEFAULT_LIMIT = 5
# Candidates from each of the two rankings, and how many of the best a reranker reads.
CANDIDATES, RERANKED = 100, 20
MAX_QUERY_CHARACTERS = 8000
ATTEMPTS = 10
# A passage that holds the query word for word gains as much as the best of either ranking.
VERBATIM_BONUS = 0.5
CONTEXT_WEIGHT = 1 / 3

_INDEX: BindParameter[str] = bindparam("index")
_IN_COLLECTION = documents.c.collection_id == collections.c.id
# Two ranges are found by key, where `!=` would read every document.
STALE = select(collections.c.name).where(
    collections.c.id.in_(bindparam("ids", expanding=True)),
    or_(
        *(
            exists().where(_IN_COLLECTION, other)
            for other in (documents.c.index_name < _INDEX, documents.c.index_name > _INDEX)
        )
    ),
)
PASSAGES = select(
    chunks.c.id, chunks.c.hit, documents.c.collection_id, documents.c.name, documents.c.metadata_json
).where(chunks.c.id.in_(bindparam("ids", expanding=True)), chunks.c.revision == documents.c.revision)
_REVISIONS: BindParameter[list[str]] = bindparam("revisions", expanding=True)
# Whether each revision is finished. One that is not listed will never be a document's again.
STATES = (
    select(documents.c.revision, true())
    .where(documents.c.revision.in_(_REVISIONS))
    .union_all(
        select(loose_revisions.c.revision, false()).where(
            loose_revisions.c.revision.in_(_REVISIONS), loose_revisions.c.expires_at > 0
        )
    )
)


def fuse(dense: Scores, keyword: Scores) -> Scores:
    """The mean of the two scores, each scaled to 0..1. Unlike a fusion of ranks, it keeps a clear lead clear."""
    fused = dict.fromkeys(dense | keyword, 0.0)
    for scores in (dense, keyword):
        best = max(scores.values(), default=0)
        # A short list holds every match, so even its last is better than none.
        worst = min([*scores.values()] if len(scores) >= CANDIDATES else [*scores.values(), 0])
        for id, score in scores.items():
            fused[id] += ((score - worst) / (best - worst) if best > worst else 1) / 2
    return fused


class Search:
    def __init__(
        self, settings: Settings, database: Database, peers: Peers, meter: Meter, vectors: Vectors, ragie: Ragie
    ) -> None:
        self._settings, self._database, self._peers = settings, database, peers
        self._collections, self._vectors, self._ragie = Collections(database), vectors, ragie
        self._fallbacks = meter.create_counter(
            "runyard.retrieval.fallbacks", description="Searches that Ragie should have served and did not."
        )

    async def search(self, request: SearchRequest, caller: Caller) -> SearchResponse:
        most = self._settings.limits.input_bytes
        if len(request.query.encode()) > most:
            raise InvalidArgument("INPUT_TOO_LARGE", f"the query is larger than {most} bytes (limits.input_bytes)")
        if not (query := request.query.strip()[:MAX_QUERY_CHARACTERS]):
            raise InvalidArgument("BAD_REQUEST", "the query is blank", fields={"query": "blank"})
        request.query, request.limit = query, request.limit or DEFAULT_LIMIT
        names = list(dict.fromkeys(filter(None, [request.collection, *request.collections])))
        remote = [name for name in names or self._ragie.collections if name in self._ragie.collections]
        if names:
            local = await self._collections.resolve(caller, request.user, names, remote, request.prefer_shared)
        else:
            local = await self._collections.readable(caller, request.user)
        response, rankings = SearchResponse(), []
        joined = _asking(request, "\n".join([*request.context[:1], query]), request.limit)
        for name in remote:
            try:
                rankings.append(await self._ragie.search(name, joined, caller.tenant))
                local = [collection for collection in local if collection.name != name]
            except RagieFailed as error:
                self._fallbacks.add(1)
                missed = f"Ragie did not serve {name!r} ({error})"
                if any(collection.name == name for collection in local):
                    response.notices.append(f"{missed}, so the local index was searched")
                elif names:
                    raise Unavailable("RAGIE_FAILED", f"{missed}, and it has no local copy") from None
                else:
                    response.notices.append(f"{missed}, so it was left out")
        if filled := [collection for collection in local if collection.filled]:
            rankings.append(await self._search_in_context(request, caller, filled))
        # Ragie's scores cannot be compared with ours, so the rankings take turns.
        hits = [hit for _, hit in sorted((pair for hits in rankings for pair in enumerate(hits)), key=lambda p: p[0])]
        if hits and (request.rerank if request.HasField("rerank") else self._settings.reranking.enabled):
            hits = await self._rerank(joined.query, hits[: max(request.limit, RERANKED)], caller)
        response.hits.extend(hits[: request.limit])
        return response

    async def _search_in_context(self, request: SearchRequest, caller: Caller, within: Sequence[Record]) -> list[Hit]:
        """The query tells what is asked and its context of what, so the best passage is good by both."""
        if not request.context:
            return await self._search_index(request, caller, within)
        found: dict[tuple[str, str, int, str], Hit] = {}
        for text, weight in [(request.query, 1), *((text, CONTEXT_WEIGHT) for text in request.context)]:
            for hit in await self._search_index(_asking(request, text, max(request.limit, CANDIDATES)), caller, within):
                gain, hit.score = weight * hit.score, 0
                found.setdefault((hit.collection, hit.document, hit.start, hit.text), hit).score += gain
        return sorted(found.values(), key=lambda hit: -hit.score)

    async def _search_index(self, request: SearchRequest, caller: Caller, within: Sequence[Record]) -> list[Hit]:
        names = {collection.id: collection.name for collection in within}
        index, [vector] = await self._vectors.embed(caller, [request.query], redact_pii=request.redact_pii, query=True)
        if stale := await self._database.fetch_one(STALE, {"ids": list(names), "index": index}):
            raise FailedPrecondition(
                "INDEX_STALE",
                f"the collection {stale.name!r} was indexed with another embedding model, or its index is gone; "
                "an admin must run `runyard reindex`",
            )
        terms = keywords.query_terms(request.query)
        query = Query(list(names), vector, terms, max(request.limit, CANDIDATES), tags_of(request.filter))
        dense, keyword, rows = await self._candidates(index, query)
        return await offload(_rank, request, names, dense, keyword, rows)

    async def _candidates(self, index: str, query: Query) -> tuple[Scores, Scores, Sequence[Record]]:
        """Asks again if a document changed meanwhile, or if chunks that are still being written crowd out the rest."""
        store, database = await self._vectors.store(), self._database
        gone: set[str] = set()
        hidden: set[str] = set()
        for _ in range(ATTEMPTS):
            dense, keyword = await store.search(index, query._replace(without=[*gone, *hidden]))
            rows = await database.fetch(PASSAGES, {"ids": list(dense | keyword)})
            loose = (dense | keyword).keys() - {row.id for row in rows}
            if not (doubtful := hidden | set(map(revision_of, loose))):
                break
            states = await database.fetch(STATES, {"revisions": list(doubtful)})
            unfinished = {revision for revision, finished in states if not finished}
            crowded = len(dense) == query.limit and len(loose) > query.limit // 4
            if doubtful == unfinished and not crowded:
                break
            gone |= doubtful - {revision for revision, _ in states}
            hidden = unfinished if crowded else hidden & unfinished
        return dense, keyword, rows

    async def _rerank(self, query: str, hits: list[Hit], caller: Caller) -> list[Hit]:
        peers, request = self._peers, RerankRequest(query=query, texts=map(indexed_text, hits))
        for hit, score in zip(hits, (await peers.call(caller, peers.router.Rerank, request)).scores, strict=True):
            hit.score = score
        return sorted(hits, key=lambda hit: -hit.score)


def _asking(request: SearchRequest, query: str, limit: int) -> SearchRequest:
    changed = SearchRequest()
    changed.CopyFrom(request)
    changed.query, changed.limit = query, limit
    return changed


def _rank(
    request: SearchRequest, names: dict[str, str], dense: Scores, keyword: Scores, rows: Sequence[Record]
) -> list[Hit]:
    scores, phrase, ranked = fuse(dense, keyword), keywords.folded(request.query), []
    for row in rows:
        hit = Hit.FromString(row.hit)
        verbatim = keywords.holds(hit.text, phrase)
        if verbatim or not request.HasField("min_similarity") or dense.get(row.id, -1) >= request.min_similarity:
            hit.collection, hit.document = names[row.collection_id], row.name
            hit.score = scores[row.id] + VERBATIM_BONUS * verbatim
            ranked.append((hit, row.metadata_json))
    ranked.sort(key=lambda pair: (-pair[0].score, pair[0].collection, pair[0].document, pair[0].start))
    del ranked[max(request.limit, RERANKED) :]
    for hit, metadata_json in ranked:
        hit.metadata.update(json.loads(metadata_json))
    return [hit for hit, _ in ranked]
