from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runyard.kit.node import Node, Servicers


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    yield {}
