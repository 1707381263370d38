from types import SimpleNamespace

import openai
import pytest

from runyard.v1.orchestrator_pb2 import ListRunsRequest
from tests.gateway.wire import client
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import running_mesh
from tests.support.provider import ScriptedProvider
from tests.support.runs import apply


@pytest.fixture(scope="module")
async def shop(tmp_path_factory):
    """The agent `shop`, whose `refund` needs approval and whose `note` is a write that needs none."""
    async with ScriptedProvider() as model, ScriptedEmbeddings() as embeddings, ToolEndpoint() as endpoint:
        settings = embeddings.settings(
            **model.settings,
            tools={"http": [endpoint.tool("refund"), endpoint.tool("note", approval="none")]},
            http={"keepalive_seconds": 0.2, "public_url": "https://agents.example.com"},
        )
        async with running_mesh(data_dir=tmp_path_factory.mktemp("protocols"), **settings) as mesh:
            await apply(mesh, name="shop", instructions="Be a shop.", tools=["refund", "note", "ask_user"])
            yield SimpleNamespace(mesh=mesh, model=model, endpoint=endpoint)


@pytest.fixture
def model(shop):
    shop.model.received.clear()
    shop.model.by_turn("Hello there.")
    return shop.model


@pytest.fixture
def writes(shop):
    shop.endpoint.received.clear()
    shop.endpoint.script = []
    return shop.endpoint


@pytest.fixture
async def ada(shop, request):
    """A member whom no other test knows. `await ada.runs()` gives her runs, newest first."""
    member = await shop.mesh.user(request.node.nodeid[-200:])

    async def runs():
        return (await member.orchestrator.ListRuns(ListRunsRequest())).runs

    member.runs = runs
    return member


@pytest.fixture
async def http(shop, ada, model):
    async with client(shop.mesh, ada.key) as opened:
        yield opened


@pytest.fixture
async def sdk(shop, ada, model):
    async with openai.AsyncOpenAI(base_url=f"{shop.mesh.http}/v1", api_key=ada.key) as opened:
        yield opened
