import pytest

from tests.router.apis import Replayer
from tests.support.mesh import running_mesh


@pytest.fixture(scope="module")
async def _shared_router(tmp_path_factory):
    async with Replayer() as server:
        settings = {"data_dir": tmp_path_factory.mktemp("data"), "providers": server.providers, "model_retries": 0}
        async with running_mesh("router", **settings) as mesh:
            yield mesh, server


@pytest.fixture
def rig(_shared_router):
    """One router for a whole module, and its server. With no retries, each call makes one request."""
    _, server = _shared_router
    server.replies.clear()
    server.received.clear()
    return _shared_router
