"""pgvector, with a table for each index. Index names are Runyard's own, so they are safe inside a statement."""

from collections.abc import Sequence

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from runyard.kit.errors import FailedPrecondition
from runyard.kit.sql import Database
from runyard.retrieval.stores import Point, Query, Scores, VectorStore

MAX_GRAPH_DIMENSIONS = 4000
SCOPE = "collection = ANY(:collections) AND tags @> :tags AND revision <> ALL(:without)"
NEAREST = """
    SELECT id, 1 - (vector <=> CAST(CAST(:vector AS real[]) AS halfvec)) FROM {index} WHERE {scope}
    ORDER BY vector <=> CAST(CAST(:vector AS real[]) AS halfvec) LIMIT :limit
"""
BM25 = """
    WITH matches AS (
        SELECT id, collection, tags, revision, weight, count(*) OVER (PARTITION BY term) AS holders
        FROM {index}, unnest(terms, weights) AS posting(term, weight)
        WHERE collection = ANY(:collections) AND terms && :terms AND term = ANY(:terms)
    ), corpus AS (SELECT count(*) AS size FROM {index} WHERE collection = ANY(:collections))
    SELECT id, sum(weight * ln(CAST(size + 1 AS float) / (holders + 0.5))) AS score FROM matches, corpus
    WHERE {scope} GROUP BY id ORDER BY score DESC LIMIT :limit
"""


class PgvectorStore(VectorStore):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def exists(self, index: str) -> bool:
        return bool(
            await self._database.fetch(text("SELECT 1 WHERE to_regclass(:index) IS NOT NULL"), {"index": index})
        )

    async def create(self, index: str, dimensions: int) -> None:
        def create(connection: Connection) -> None:
            # IF NOT EXISTS is not safe against another replica doing the same.
            connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('runyard vector'))"))
            connection.execute(text("CREATE EXTENSION IF NOT EXISTS vector"))
            columns = "id text PRIMARY KEY, collection text, revision text, tags text[], terms bigint[], weights real[]"
            connection.execute(text(f"CREATE TABLE {index} ({columns}, vector halfvec({dimensions}))"))
            graph = ["USING hnsw (vector halfvec_cosine_ops)"] if dimensions <= MAX_GRAPH_DIMENSIONS else []
            for key in ("(collection)", "(revision)", "USING gin (terms)", *graph):
                connection.execute(text(f"CREATE INDEX ON {index} {key}"))

        try:
            await self._database.transact(create)
        except DBAPIError as error:
            advice = "have an administrator run `CREATE EXTENSION vector` (0.8 or later), or set qdrant_url"
            raise FailedPrecondition("NO_PGVECTOR", f"pgvector cannot be used; {advice}: {error.orig}") from error

    async def drop(self, index: str) -> None:
        await self._database.execute(text(f"DROP TABLE IF EXISTS {index}"))

    async def add(self, index: str, points: Sequence[Point]) -> None:
        values = ":id, :collection, :revision, :tags, :terms, :weights, CAST(CAST(:vector AS real[]) AS halfvec)"
        rows = [point._asdict() | {"terms": list(point.terms), "weights": [*point.terms.values()]} for point in points]
        await self._database.transact(lambda c: c.execute(text(f"INSERT INTO {index} VALUES ({values})"), rows))

    async def remove(self, index: str, revisions: Sequence[str]) -> None:
        await self._database.execute(text(f"DELETE FROM {index} WHERE revision = ANY(:gone)"), {"gone": revisions})

    async def search(self, index: str, query: Query) -> tuple[Scores, Scores]:
        def search(connection: Connection) -> tuple[Scores, Scores]:
            def best(statement: str) -> Scores:
                rows = connection.execute(text(statement.format(index=index, scope=SCOPE)), query._asdict())
                return {row[0]: row[1] for row in rows}

            # A plan made for a large collection would be wrong for a small one.
            connection.execute(text("SET LOCAL plan_cache_mode = force_custom_plan"))
            connection.execute(text("SET LOCAL hnsw.iterative_scan = relaxed_order"))
            dense = best(NEAREST)
            if len(dense) < query.limit:
                # The graph gives up where the scope is a small part of it.
                connection.execute(text("SET LOCAL enable_indexscan = off"))
                dense = best(NEAREST)
            return dense, best(BM25)

        return await self._database.transact(search)

    async def close(self) -> None:
        """The database is the process's own."""
