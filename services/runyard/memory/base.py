"""What the three parts of the servicer share."""

from runyard.kit.node import Node
from runyard.memory.index import MemoryIndex


class Base:
    def __init__(self, node: Node) -> None:
        self._database = node.database
        self._index = MemoryIndex(node)
