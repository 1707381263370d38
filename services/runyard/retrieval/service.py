"""RetrievalService."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from runyard import ext
from runyard.ext.extension import collect
from runyard.ext.text import suggest
from runyard.kit.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable
from runyard.kit.identity import Caller, serves
from runyard.kit.node import Node, Servicers
from runyard.retrieval.collections import Collections, Place
from runyard.retrieval.dependents import agents_naming
from runyard.retrieval.ingest import Ingest, whole
from runyard.retrieval.parser import Parser
from runyard.retrieval.ragie import Ragie
from runyard.retrieval.revisions import Revisions
from runyard.retrieval.search import Search
from runyard.retrieval.vectors import Vectors
from runyard.v1 import retrieval_pb2 as pb

HOUSEKEEPING_SECONDS = 30


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    settings = node.settings
    vectors, ragie = Vectors(settings, node.database, node.peers), Ragie(settings.ragie)
    parser = Parser(settings.parsing, settings.limits.unpacked_document_bytes)
    async with AsyncExitStack() as stack:
        for part in (vectors, parser, ragie):
            stack.push_async_callback(part.close)
        revisions = Revisions(node.database, vectors, node.lifecycle)
        ingest = Ingest(node.database, parser, revisions, vectors, node.meter, settings.limits.document_bytes)
        if not node.one_off:
            node.lifecycle.every(HOUSEKEEPING_SECONDS, revisions.sweep)
            node.lifecycle.every(HOUSEKEEPING_SECONDS, parser.rest)
            if settings.qdrant_url:
                node.lifecycle.on_ready.append(vectors.check_server)
                node.lifecycle.every(HOUSEKEEPING_SECONDS, ingest.mend_after_restore)
        yield {pb.DESCRIPTOR.services_by_name["RetrievalService"]: Retrieval(node, vectors, ingest, ragie, revisions)}


class Retrieval:
    def __init__(self, node: Node, vectors: Vectors, ingest: Ingest, ragie: Ragie, revisions: Revisions) -> None:
        self._tracer, self._revisions, self._ingest = node.tracer, revisions, ingest
        self._sources: dict[str, ext.Source] = collect("source", node.extensions, lambda found: found.sources)
        self._collections, self._ragie, self._peers = Collections(node.database), ragie, node.peers
        self._search = Search(node.settings, node.database, node.peers, node.meter, vectors, ragie)
        self.ListCollections = self._collections.list_collections
        self.ListDocuments = self._collections.list_documents

    async def UploadDocument(
        self, requests: AsyncIterator[pb.UploadDocumentRequest], caller: Caller
    ) -> pb.IngestDocumentResponse:
        disorder = InvalidArgument("BAD_REQUEST", "an upload is one header, and then the data")

        async def pieces() -> AsyncIterator[bytes]:
            async for request in requests:
                if request.HasField("header"):
                    raise disorder
                yield request.data

        first = await anext(requests, None)
        if first is None or not first.HasField("header"):
            raise disorder
        return await self._ingest.upload(caller, first.header, pieces())

    async def IngestDocument(self, request: pb.IngestDocumentRequest, caller: Caller) -> pb.IngestDocumentResponse:
        return await self._ingest.upload(caller, request.header, whole(request.data))

    async def Search(self, request: pb.SearchRequest, caller: Caller) -> pb.SearchResponse:
        with self._tracer.span("retrieval", {"gen_ai.operation.name": "retrieval"}) as span:
            response = await self._search.search(request, caller.reader)
            span.set_attribute("runyard.retrieval.hits", len(response.hits))
            return response

    async def DeleteDocument(self, request: pb.DeleteDocumentRequest, caller: Caller) -> pb.DeleteDocumentResponse:
        await self._revisions.delete_document(caller, Place.of(caller, request.user, request.collection), request.name)
        return pb.DeleteDocumentResponse()

    async def DeleteCollection(
        self, request: pb.DeleteCollectionRequest, caller: Caller
    ) -> pb.DeleteCollectionResponse:
        place, notices = Place.of(caller, request.user, request.collection), []
        if await self._collections.serves_agents(place):
            try:
                notices = await self._dependents(caller, place, "will fail without it")
            except Unavailable:
                if not request.force:
                    raise
        # A member's collection serves only their own runs, which is theirs to decide.
        if notices and caller.is_admin and not request.force:
            raise FailedPrecondition("COLLECTION_IN_USE", f"{notices[0]}; change them first, or set force")
        await self._revisions.delete_collection(caller, place)
        return pb.DeleteCollectionResponse(notices=notices)

    async def ShareCollection(self, request: pb.ShareCollectionRequest, caller: Caller) -> pb.Collection:
        collection, place = (
            await self._collections.share(request, caller),
            Place.of(caller, request.user, request.collection),
        )
        # Closing a collection must not wait for the orchestrator.
        with suppress(Unavailable):
            if not request.shared and await self._collections.serves_agents(place):
                collection.notices.extend(await self._dependents(caller, place, "will fail for other users"))
        return collection

    async def _dependents(self, caller: Caller, place: Place, outcome: str) -> list[str]:
        agents = place.name not in self._ragie.collections and await agents_naming(self._peers, caller, place.name)
        return [f"agents that search {place.name!r} {outcome}: {agents}"] if agents else []

    async def CheckCollections(
        self, request: pb.CheckCollectionsRequest, caller: Caller
    ) -> pb.CheckCollectionsResponse:
        return await self._collections.check(caller, request.names, self._ragie.collections)

    def SyncSource(self, request: pb.SyncSourceRequest, caller: Caller) -> AsyncIterator[pb.IngestProgress]:
        usable = {name: source for name, source in self._sources.items() if serves(source.tenants, caller.tenant)}
        if request.source not in usable:
            raise NotFound("SOURCE_NOT_FOUND", f"no source {request.source!r}{suggest(request.source, usable)}")
        return self._ingest.sync(caller, usable[request.source], request)

    def Reindex(self, request: pb.ReindexRequest, caller: Caller) -> AsyncIterator[pb.IngestProgress]:
        return self._ingest.reindex(caller)

    async def EraseDocuments(self, request: pb.EraseDocumentsRequest, caller: Caller) -> pb.EraseDocumentsResponse:
        await self._revisions.erase(caller, caller.subject(request.user))
        return pb.EraseDocumentsResponse()
