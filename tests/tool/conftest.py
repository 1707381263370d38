import pytest

from tests.support.endpoint import ToolEndpoint


@pytest.fixture
async def endpoint():
    async with ToolEndpoint() as server:
        yield server
