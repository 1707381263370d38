import httpx2
import pytest

from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import running_mesh
from tests.support.provider import ScriptedProvider
from tests.support.runs import apply


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with ScriptedProvider() as model, ScriptedEmbeddings() as embeddings, ToolEndpoint() as endpoint:
        spare = model.settings["providers"]["mock"]
        settings = embeddings.settings(
            providers={"mock": spare, "spare": spare},
            models={"default": ["mock/model", "spare/other"]},
            prices=model.settings["prices"],
            model_retries=0,
            tools={"http": [endpoint.tool("refund")]},
            http={"keepalive_seconds": 0.2, "max_body_bytes": 2**20, "max_upload_bytes": 2**21},
        )
        async with running_mesh(data_dir=tmp_path_factory.mktemp("gateway"), **settings) as mesh:
            await apply(mesh, name="shop", tools=["refund"])
            yield mesh, model


@pytest.fixture
def mesh(shared):
    return shared[0]


@pytest.fixture
def model(shared):
    scripted = shared[1]
    scripted.received.clear()
    scripted.by_turn("Hello there.")
    return scripted


@pytest.fixture
async def ada(mesh, request):
    """A member whom no other test knows."""
    return await mesh.user(request.node.name[:200])


@pytest.fixture
async def http(mesh, ada, model):
    headers = {"authorization": f"Bearer {ada.key}"}
    async with httpx2.AsyncClient(base_url=mesh.http, headers=headers, timeout=60, verify=False) as client:
        yield client
