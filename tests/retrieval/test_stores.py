"""One suite for every vector store."""

import asyncio
import os
import secrets

import pytest

from runyard.kit.errors import Outage
from runyard.kit.sql.postgres import Postgres
from runyard.retrieval.stores import Point, Query
from tests.support.servers import free_port

pytestmark = pytest.mark.filterwarnings("ignore:Payload indexes have no effect", "ignore:Local mode performs exact")
KINDS = ["edge", "qdrant-local", "pgvector", *(["qdrant-server"] if os.environ.get("QDRANT_URL") else [])]


@pytest.fixture(scope="module", params=KINDS)
async def store(request, tmp_path_factory):
    database = None
    if request.param == "edge":
        from runyard.retrieval.stores.edge import EdgeStore

        opened = EdgeStore(tmp_path_factory.mktemp("edge") / "vectors")
    elif request.param == "pgvector":
        from runyard.retrieval.stores.pgvector import PgvectorStore

        database = Postgres(request.getfixturevalue("postgres").new_database(), 4)
        opened = PgvectorStore(database)
    else:
        from qdrant_client import AsyncQdrantClient

        from runyard.retrieval.stores.qdrant import QdrantStore

        if request.param == "qdrant-local":
            opened = QdrantStore(AsyncQdrantClient(":memory:"))
        else:
            opened = QdrantStore.at(os.environ["QDRANT_URL"], os.environ.get("QDRANT_KEY"))
    yield opened
    await opened.close()
    if database:
        await database.close()


@pytest.fixture
async def index(store):
    name = f"runyard_test_{secrets.token_hex(4)}"
    await store.create(name, 2)
    yield name
    await store.drop(name)


def key(number):
    return f"{number:032x}"


def point(number, vector=(1, 0), terms=None, collection="a", revision="r", tags=()):
    return Point(key(number), collection, revision, list(tags), [*map(float, vector)], terms or {})


async def ids(store, index, collections=("a",), **narrowed):
    dense, keyword = await store.search(index, Query(list(collections), [1.0, 0.0], [7], 100, **narrowed))
    assert dense.keys() == keyword.keys()
    return sorted(int(id, 16) for id in dense)


async def test_an_index_exists_until_dropped(store, index):
    assert await store.exists(index)
    assert await ids(store, index) == []
    await store.drop(index)
    assert not await store.exists(index)


async def test_dense_scores_are_cosines(store, index):
    await store.add(index, [point(1, (1, 0)), point(2, (0.6, 0.8)), point(3, (-1, 0))])
    dense, keyword = await store.search(index, Query(["a"], [1.0, 0.0], [], 2))
    assert dense == pytest.approx({key(1): 1, key(2): 0.6}, abs=1e-3)
    assert keyword == {}


async def test_bm25_counts_rarity_within_the_collection_alone(store, index):
    rare = 2**32 - 1
    await store.add(index, [point(1, terms={7: 1.0}), point(2, terms={7: 1.0, rare: 2.0}), point(3, terms={9: 1.0})])
    await store.add(index, [point(number, terms={rare: 1.0}, collection="b") for number in range(10, 30)])
    _, keyword = await store.search(index, Query(["a"], [1.0, 0.0], [7, rare], 10))
    # ln(4 / 2.5) for the common term, and ln(4 / 1.5) for the rare one.
    assert keyword == pytest.approx({key(1): 0.470, key(2): 0.470 + 2 * 0.981}, abs=1e-2)


async def test_scope(store, index):
    terms = {7: 1.0}
    await store.add(
        index,
        [
            point(1, terms=terms, tags=["x", "y"], revision="one"),
            point(2, terms=terms, tags=["x"], revision="two"),
            point(3, terms=terms, tags=["x", "y"], revision="three", collection="b"),
        ],
    )
    assert await ids(store, index) == [1, 2]
    assert await ids(store, index, ["a", "b"]) == [1, 2, 3]
    assert await ids(store, index, tags=["x", "y"]) == [1]
    assert await ids(store, index, without=["one"]) == [2]
    await store.remove(index, ["one", "three", "never there"])
    assert await ids(store, index, ["a", "b"]) == [2]


async def test_a_small_collection_is_found_among_nearer_points(store, index):
    await store.add(index, [point(number, (1, number / 1e3), collection="b") for number in range(10, 310)])
    await store.add(index, [point(1, (-1, 0.1), {7: 1.0})])
    assert await ids(store, index) == [1]


async def test_writes_and_searches_side_by_side(store, index):
    async def write_then_read(number):
        await store.add(index, [point(number, terms={7: 1.0})])
        assert key(number) in (await store.search(index, Query(["a"], [1.0, 0.0], [7], 100)))[0]

    await asyncio.gather(*map(write_then_read, range(1, 17)))
    assert await ids(store, index) == list(range(1, 17))


async def test_a_qdrant_that_is_down_is_an_outage():
    from runyard.retrieval.stores.qdrant import QdrantStore

    down = QdrantStore.at(f"http://127.0.0.1:{free_port()}", None)
    with pytest.raises(Outage, match="Qdrant cannot be reached"):
        await down.exists("any")
    await down.close()
