"""The memory service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runyard.kit.node import Node, Servicers
from runyard.memory.conversations import Conversations
from runyard.memory.history import History
from runyard.memory.memories import Memories
from runyard.v1 import memory_pb2


class MemoryServicer(History, Conversations, Memories):
    pass


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    yield {memory_pb2.DESCRIPTOR.services_by_name["MemoryService"]: MemoryServicer(node)}
