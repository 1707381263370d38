import pytest

from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import running_mesh


@pytest.fixture
async def embeddings():
    async with ScriptedEmbeddings() as scripted:
        yield scripted


@pytest.fixture
def start(start_mesh, embeddings):
    """Starts retrieval and the router, with scripted embeddings."""
    return lambda **settings: start_mesh("retrieval", "router", **embeddings.settings(**settings))


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
async def mesh(request, tmp_path_factory):
    """Shared by a module's tests, which keep apart by each using a tenant of its own."""
    stores = {"database_url": request.getfixturevalue("postgres").new_database()} if request.param == "postgres" else {}
    async with ScriptedEmbeddings() as scripted:
        settings = scripted.settings(data_dir=tmp_path_factory.mktemp("data"), **stores)
        async with running_mesh("orchestrator", "retrieval", "router", **settings) as running:
            running.embeddings = scripted
            yield running
