"""Qdrant Edge, in a child process: it holds the interpreter's lock for as long as it builds a graph."""

import json
import shutil
import uuid
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import qdrant_edge as edge
from filelock import FileLock

from runyard.kit.children import Child, ChildDied
from runyard.kit.sharing import Gate
from runyard.retrieval.stores import Point, Query, Scores, VectorStore

T = TypeVar("T")
# Searches wait while a segment's graph is built, and each segment adds to every search.
MAX_SEGMENT_KIB = 48_000
COPY_BATCH = 1000
# A file in each index that nothing has been removed from.
UNTOUCHED = "nothing-removed"


class EdgeStore(VectorStore):
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._child = Child()
        # The child takes calls in order, so this keeps one caller's many from getting ahead of another's one.
        self._turns = Gate(1)

    async def exists(self, index: str) -> bool:
        # While its copy takes its place, it is under one name or the other.
        path = self._folder / index
        return path.exists() or path.with_suffix(".old").exists() or path.exists()

    async def create(self, index: str, dimensions: int) -> None:
        await self._call(_create, index, dimensions)

    async def drop(self, index: str) -> None:
        await self._call(_drop, index)

    async def add(self, index: str, points: Sequence[Point]) -> None:
        await self._call(_add, index, points)

    async def remove(self, index: str, revisions: Sequence[str]) -> None:
        await self._call(_remove, index, revisions)

    async def wipe_removed(self, index: str) -> None:
        await self._call(_rewrite, index)

    async def search(self, index: str, query: Query) -> tuple[Scores, Scores]:
        return await self._call(_search, index, query)

    async def close(self) -> None:
        await self._child.stop()

    async def _call(self, function: Callable[..., T], index: str, *arguments: object) -> T:
        # Imported here to keep gRPC out of the child.
        from runyard.kit.errors import FailedPrecondition, Outage

        try:
            with await self._turns.enter():
                return await self._child.call(function, self._folder / index, *arguments)
        except ChildDied:
            raise Outage("STORE_UNAVAILABLE", "the vector index's process ended; try again") from None
        # Edge raises plain Exception.
        except Exception as error:
            advice = "if the disk has room, delete `vectors` in data_dir and run `runyard reindex`"
            raise FailedPrecondition("INDEX_BROKEN", f"the vector index cannot be used; {advice}: {error}") from error


# The rest runs in the child.
_shards: dict[Path, edge.EdgeShard] = {}


@cache
def _hold(folder: Path) -> FileLock:
    """Waits for the child of a killed process, which outlives it until its last call ends."""
    lock = FileLock(folder.with_suffix(".lock"))
    lock.acquire()
    return lock


def _shard(path: Path) -> edge.EdgeShard:
    if path not in _shards:
        _hold(path.parent)
        if not path.exists():  # A crash came between the two renames of `_rewrite`.
            path.with_suffix(".old").rename(path)
        _shards[path] = edge.EdgeShard.load(str(path))
    return _shards[path]


def _create(path: Path, dimensions: int) -> None:
    _hold(path.parent)
    path.mkdir(parents=True)
    config = edge.EdgeConfig(
        vectors={"dense": edge.EdgeVectorParams(dimensions, edge.Distance.Cosine)},
        sparse_vectors={"terms": edge.EdgeSparseVectorParams(modifier=edge.Modifier.Idf)},
        hnsw_config=edge.HnswIndexConfig(m=16, ef_construct=64, full_scan_threshold=10_000, payload_m=0),
        optimizers=edge.EdgeOptimizersConfig(default_segment_number=2, max_segment_size=MAX_SEGMENT_KIB),
    )
    shard = _shards[path] = edge.EdgeShard.create(str(path), config)
    for field in ("collection", "revision", "tags"):
        shard.update(edge.UpdateOperation.create_field_index(field, edge.PayloadSchemaType.Keyword))
    shard.flush()
    (path / UNTOUCHED).touch()


def _close(path: Path) -> None:
    if shard := _shards.pop(path, None):
        shard.close()


def _drop(path: Path) -> None:
    _close(path)
    for each in (path.with_suffix(".new"), path.with_suffix(".old"), path):
        shutil.rmtree(each, ignore_errors=True)


def _rewrite(path: Path) -> None:
    """Edge only marks a point as deleted, in its segments and in its log. A copy of the living ones has no trace."""
    shard, new, old = _shard(path), path.with_suffix(".new"), path.with_suffix(".old")
    _close(new)
    for leftover in filter(Path.exists, (new, old)):
        shutil.rmtree(leftover)
    if (path / UNTOUCHED).exists():
        return
    _create(new, _dimensions(path))
    offset = None
    while True:
        records, offset = shard.scroll(edge.ScrollRequest(offset, COPY_BATCH, with_payload=True, with_vector=True))
        points = [edge.Point(record.id, record.vector or {}, record.payload) for record in records]
        _update(new, edge.UpdateOperation.upsert_points(points))
        if offset is None:
            break
    _close(new)
    _close(path)
    path.rename(old)
    new.rename(path)
    shutil.rmtree(old)


def _dimensions(path: Path) -> int:
    return int(json.loads((path / "edge_config.json").read_bytes())["vectors"]["dense"]["size"])


def _update(path: Path, operation: edge.UpdateOperation) -> None:
    shard = _shard(path)
    shard.update(operation)
    shard.flush()
    shard.optimize()


def _add(path: Path, points: Sequence[Point]) -> None:
    def stored(point: Point) -> edge.Point:
        terms = edge.SparseVector(list(point.terms), list(point.terms.values()))
        payload = {"collection": point.collection, "revision": point.revision, "tags": list(point.tags)}
        return edge.Point(uuid.UUID(point.id), {"dense": point.vector, "terms": terms}, payload)

    _update(path, edge.UpdateOperation.upsert_points([stored(point) for point in points]))


def _among(field: str, values: Sequence[str]) -> Any:
    return edge.FieldCondition(field, edge.MatchAny(list(values)))


def _remove(path: Path, revisions: Sequence[str]) -> None:
    (path / UNTOUCHED).unlink(missing_ok=True)
    _update(path, edge.UpdateOperation.delete_points_by_filter(edge.Filter([_among("revision", revisions)])))


def _search(path: Path, query: Query) -> tuple[Scores, Scores]:
    corpus = _among("collection", query.collections)
    scope = edge.Filter(
        must=[corpus, *(_among("tags", [tag]) for tag in query.tags)],
        must_not=[_among("revision", query.without)] if query.without else None,
    )

    def best(vector: Any, using: str, params: edge.SearchParams) -> Scores:
        request = edge.QueryRequest(query.limit, query=edge.Query.Nearest(vector, using), filter=scope, params=params)
        return {uuid.UUID(str(point.id)).hex: point.score for point in _shard(path).query(request)}

    terms = edge.SparseVector(query.terms, [1.0] * len(query.terms))
    return (
        best(query.vector, "dense", edge.SearchParams()),
        best(terms, "terms", edge.SearchParams(idf=edge.IdfParams(edge.Filter([corpus])))) if query.terms else {},
    )
