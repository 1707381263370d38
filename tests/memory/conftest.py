import pytest

from tests.support.endpoint import ToolEndpoint
from tests.support.long_tasks import page
from tests.support.runs import apply


@pytest.fixture
async def endpoint():
    async with ToolEndpoint() as counting:
        yield counting


@pytest.fixture
def start_desk(start_mesh, provider, endpoint):
    """A mesh with the agent `desk`, which can `read` a page of this size and `pay`."""

    async def start(window=8000, page_size=3000, agent=None, **settings):
        endpoint.script = lambda request: page(request.json["page"], page_size) if "page" in request.json else "paid"
        tools = [endpoint.tool("read", effect="read", approval="none"), endpoint.tool("pay", approval="none")]
        settings = provider.settings | {"model_limits": {"mock/model": {"context_window": window}}} | settings
        mesh = await start_mesh(**settings, tools={"http": tools})
        limits = {"max_steps": 100, "max_tool_calls": 100}
        await apply(mesh, **{"name": "desk", "tools": ["read", "pay"], "limits": limits, **(agent or {})})
        return mesh

    return start
