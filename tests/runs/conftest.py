import pytest

from tests.support.endpoint import ToolEndpoint
from tests.support.runs import apply


@pytest.fixture
async def endpoint():
    async with ToolEndpoint() as counting:
        yield counting


@pytest.fixture
def start_shop(start_mesh, provider, endpoint):
    """A mesh with the agent `shop`, whose tools are the calculator and `refund`. Keywords describe `refund`."""

    async def start(settings=None, **refund):
        mesh = await start_mesh(**provider.settings | (settings or {}), tools={"http": [endpoint.tool(**refund)]})
        await apply(mesh, name="shop", tools=["calculator", "refund"])
        return mesh

    return start
