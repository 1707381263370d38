"""The interface that every vector store offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

# By point id.
Scores: TypeAlias = dict[str, float]


class Point(NamedTuple):
    # 32 hexadecimal digits.
    id: str
    collection: str
    revision: str
    tags: Sequence[str]
    vector: list[float]
    # BM25 weights without the IDF, which the store applies.
    terms: Mapping[int, float]


class Query(NamedTuple):
    collections: Sequence[str]
    vector: list[float]
    terms: list[int]
    limit: int
    # A point must have all of these tags, and none of these revisions.
    tags: Sequence[str] = ()
    without: Sequence[str] = ()


class VectorStore(ABC):
    """Holds named indexes. A write is durable once it returns. Every method raises Outage if the store is down."""

    async def check(self) -> None:
        """Raises FailedPrecondition if the store lacks something that is needed. It is cheap once it has passed."""
        return

    @abstractmethod
    async def exists(self, index: str) -> bool: ...

    @abstractmethod
    async def create(self, index: str, dimensions: int) -> None: ...

    @abstractmethod
    async def drop(self, index: str) -> None:
        """Does nothing if there is no such index."""

    @abstractmethod
    async def add(self, index: str, points: Sequence[Point]) -> None: ...

    @abstractmethod
    async def remove(self, index: str, revisions: Sequence[str]) -> None: ...

    async def lacks(self, index: str, ids: Sequence[str]) -> set[str]:
        """Those of these points that are gone. Only a store that is not restored together with SQL can lose any."""
        return set()

    async def wipe_removed(self, index: str) -> None:
        """Clears removed points out of the store's files. A server does that in its own time."""
        return

    @abstractmethod
    async def search(self, index: str, query: Query) -> tuple[Scores, Scores]:
        """The best points by cosine, and by BM25.

        How rare a term is counts within the query's collections, so nobody else's documents sway a score.
        """

    @abstractmethod
    async def close(self) -> None: ...
