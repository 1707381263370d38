from runyard.v1 import retrieval_pb2 as pb


async def ingest(stubs, name, data, collection="docs", **header):
    request = pb.IngestDocumentRequest(
        header=pb.DocumentHeader(collection=collection, name=name, **header),
        data=data.encode() if isinstance(data, str) else data,
    )
    return await stubs.retrieval.IngestDocument(request)


async def search(stubs, query, collection="docs", **request):
    return (await stubs.retrieval.Search(pb.SearchRequest(collection=collection, query=query, **request))).hits


async def found(stubs, query, collection="docs", **request):
    return [hit.document for hit in await search(stubs, query, collection, **request)]


async def listed(stubs, collection="docs", **request):
    reply = await stubs.retrieval.ListDocuments(pb.ListDocumentsRequest(collection=collection, **request))
    return [document.name for document in reply.documents]


async def reindex(stubs):
    return [progress async for progress in stubs.retrieval.Reindex(pb.ReindexRequest())]
