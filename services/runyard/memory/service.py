"""The memory service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from runyard.kit.node import Node, Servicers
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database
from runyard.memory.conversations import Conversations
from runyard.memory.history import History
from runyard.memory.index import SWEEP_SECONDS, MemoryIndex
from runyard.memory.memories import Memories
from runyard.memory.retention import prune
from runyard.v1 import memory_pb2


class MemoryServicer(History, Conversations, Memories):
    def __init__(self, database: Database, index: MemoryIndex, peers: Peers) -> None:
        self._database, self._index, self._peers = database, index, peers


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    index = MemoryIndex(node.database, node.peers, node.lifecycle)
    if not node.one_off:
        node.lifecycle.every(SWEEP_SECONDS, index.sweep)
        if days := node.settings.retention_days:
            node.lifecycle.every(min(600, days * 86400), partial(prune, node.database, index, days))
    yield {memory_pb2.DESCRIPTOR.services_by_name["MemoryService"]: MemoryServicer(node.database, index, node.peers)}
