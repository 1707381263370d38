"""RetrievalService."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from runyard import ext
from runyard.ext.extension import collect
from runyard.ext.text import suggest
from runyard.kit.errors import InvalidArgument, NotFound
from runyard.kit.identity import Caller, serves
from runyard.kit.node import Node, Servicers
from runyard.retrieval.collections import Collections, Place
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
    vectors, parser, ragie = Vectors(node), Parser(node.settings), Ragie(node.settings.ragie)
    async with AsyncExitStack() as stack:
        for part in (vectors, parser, ragie):
            stack.push_async_callback(part.close)
        revisions = Revisions(node, vectors)
        if not node.one_off:
            node.lifecycle.every(HOUSEKEEPING_SECONDS, revisions.sweep)
            node.lifecycle.every(HOUSEKEEPING_SECONDS, parser.rest)
        yield {pb.DESCRIPTOR.services_by_name["RetrievalService"]: Retrieval(node, vectors, parser, ragie, revisions)}


class Retrieval:
    def __init__(self, node: Node, vectors: Vectors, parser: Parser, ragie: Ragie, revisions: Revisions) -> None:
        self._tracer, self._revisions = node.tracer, revisions
        self._sources: dict[str, ext.Source] = collect("source", node.extensions, lambda found: found.sources)
        catalog = Collections(node.database)
        self._collections, self._ragie = catalog, ragie
        self._ingest = Ingest(node, parser, revisions, vectors)
        self._search = Search(node, catalog, vectors, ragie)
        self.ListCollections = catalog.list_collections
        self.ListDocuments = catalog.list_documents
        self.ShareCollection = catalog.share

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
            response = await self._search.search(request, caller)
            span.set_attribute("runyard.retrieval.hits", len(response.hits))
            return response

    async def DeleteDocument(self, request: pb.DeleteDocumentRequest, caller: Caller) -> pb.DeleteDocumentResponse:
        await self._revisions.delete_document(caller, Place.of(caller, request.user, request.collection), request.name)
        return pb.DeleteDocumentResponse()

    async def DeleteCollection(
        self, request: pb.DeleteCollectionRequest, caller: Caller
    ) -> pb.DeleteCollectionResponse:
        await self._revisions.delete_collection(caller, Place.of(caller, request.user, request.collection))
        return pb.DeleteCollectionResponse()

    async def CheckCollections(
        self, request: pb.CheckCollectionsRequest, caller: Caller
    ) -> pb.CheckCollectionsResponse:
        return await self._collections.check(caller.tenant, request.names, self._ragie.collections)

    def SyncSource(self, request: pb.SyncSourceRequest, caller: Caller) -> AsyncIterator[pb.IngestProgress]:
        usable = {name: source for name, source in self._sources.items() if serves(source.tenants, caller.tenant)}
        if request.source not in usable:
            raise NotFound("SOURCE_NOT_FOUND", f"no source {request.source!r}{suggest(request.source, usable)}")
        return self._ingest.sync(
            caller, usable[request.source], Place.of(caller, "", request.collection), request.prune
        )

    def Reindex(self, request: pb.ReindexRequest, caller: Caller) -> AsyncIterator[pb.IngestProgress]:
        return self._ingest.reindex(caller)

    async def EraseDocuments(self, request: pb.EraseDocumentsRequest, caller: Caller) -> pb.EraseDocumentsResponse:
        await self._revisions.erase(caller, caller.subject(request.user))
        return pb.EraseDocumentsResponse()
