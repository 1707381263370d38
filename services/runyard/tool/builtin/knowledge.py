"""Tools over the caller's documents and memories, which other services hold."""

from typing import Annotated

from pydantic import Field

from runyard.ext import Tool, ToolOutput, tool
from runyard.kit.retry import patiently
from runyard.kit.rpc.peers import Peers
from runyard.tool.calls import Call
from runyard.v1.memory_pb2 import SaveMemoryRequest, SearchMemoriesRequest
from runyard.v1.message_pb2 import Hit
from runyard.v1.retrieval_pb2 import SearchRequest

Words = Annotated[str, Field(min_length=1)]
Limit = Annotated[int, Field(ge=1, le=20)]


def _passage(hit: Hit) -> str:
    place = ", ".join(filter(None, [hit.document, f"page {hit.page}" if hit.page else "", hit.heading]))
    return f"From {place}:\n{hit.text}"


def knowledge_tools(peers: Peers) -> list[Tool]:
    @tool(effect="read", tenants=["*"])
    async def document_search(call: Call, query: Words, limit: Limit = 5) -> ToolOutput:
        """Searches the user's documents and gives the best passages, each with the name of its document."""
        request = SearchRequest(
            query=query,
            limit=limit,
            collections=call.collections,
            prefer_shared=call.prefer_shared,
            redact_pii=call.redact_pii,
        )
        found = await peers.call(call.caller, peers.retrieval.Search, request)
        passages = [_passage(hit) for hit in found.hits] or ["No passage was found."]
        return ToolOutput("\n\n".join([*found.notices, *passages]), found.hits)

    @tool(effect="read", tenants=["*"])
    async def memory_search(call: Call, query: Words, limit: Limit = 5) -> str:
        """Searches what is remembered about the user from earlier conversations."""
        request = SearchMemoriesRequest(query=query, limit=limit, redact_pii=call.redact_pii)
        found = await peers.call(call.caller, peers.memory.SearchMemories, request)
        lines = [f"{memory.create_time.ToDatetime():%Y-%m-%d}: {memory.text}" for memory in found.memories]
        return "\n\n".join(lines) or "No memory was found."

    @tool(effect="idempotent", approval="none", tenants=["*"])
    async def memory_save(call: Call, text: Words) -> str:
        """Remembers one fact about the user for later conversations."""
        request = SaveMemoryRequest(text=text, request_id=call.call_id, redact_pii=call.redact_pii)
        await patiently(lambda: peers.call(call.caller, peers.memory.SaveMemory, request))
        return "Saved."

    return [document_search, memory_search, memory_save]
