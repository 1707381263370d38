import pytest

from runyard.ext import Extension, ToolOutput, tool
from runyard.v1.message_pb2 import Hit
from tests.strategies.rig import running_rig


@tool(effect="read")
async def atlas(query: str) -> ToolOutput:
    """Searches an atlas."""
    hits = [Hit(document="guide.md", text="A harbour."), Hit(document="charts.pdf", page=7, text="40 metres.")]
    return ToolOutput("Two passages.", hits)


@pytest.fixture(scope="module")
async def shared_rig(tmp_path_factory):
    async with running_rig(tmp_path_factory.mktemp("data"), extensions=[Extension("maps", tools=[atlas])]) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    return shared_rig.reset()
