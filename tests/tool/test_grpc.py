import json
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection
from grpc_tools import protoc

from runyard.kit.errors import StartupError
from runyard.tool.descriptors import reflect
from tests.support.mesh import refused
from tests.tool.calling import TRACE, call, definitions, error, result, statuses, traced

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def descriptor_set(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "shop.binpb"
    includes = [f"-I{HERE}", f"-I{files('grpc_tools') / '_proto'}"]
    assert protoc.main(["protoc", *includes, "--include_imports", f"-o{path}", "shop.proto"]) == 0
    return path


class Shop:
    """Gives each order back, unless its id asks for something else."""

    def __init__(self, descriptor_set):
        self.pool, self.calls = DescriptorPool(), []
        for file in FileDescriptorSet.FromString(descriptor_set.read_bytes()).file:
            self.pool.Add(file)

    async def start(self, reflects=True):
        kind = GetMessageClass(self.pool.FindMessageTypeByName("shop.v1.Order"))
        handler = grpc.unary_unary_rpc_method_handler(self.get, kind.FromString, kind.SerializeToString)
        self.server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("shop.v1.Orders", {"GetOrder": handler})]
        )
        if reflects:
            reflection.enable_server_reflection(["shop.v1.Orders"], self.server, self.pool)
        self.target = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        await self.server.start()

    async def get(self, order, context):
        self.calls.append(dict(context.invocation_metadata()))
        if order.order_id in grpc.StatusCode.__members__:
            await context.abort(grpc.StatusCode[order.order_id], "as asked")
        if order.order_id == "huge":
            order.order_id = "x" * order.cents
        if order.order_id == "never":
            order.due.seconds = 2**62
        return order

    def tool(self, name="order", **settings):
        return {"name": name, "target": self.target, "method": "shop.v1.Orders/GetOrder", **settings}


@pytest.fixture
async def shop(descriptor_set):
    shop = Shop(descriptor_set)
    yield shop
    await shop.server.stop(None)


@pytest.mark.parametrize("reflects", [True, False])
async def test_a_method_becomes_a_tool(start_mesh, shop, descriptor_set, reflects):
    await shop.start(reflects)
    source = {} if reflects else {"descriptor_set": descriptor_set}
    tool = shop.tool(effect="read", bind={"customer_id": "user"}, headers={"X-Key": "secret"}, **source)
    peer = (await start_mesh("tool", tools={"grpc": [tool]})).peer("ann")
    assert json.loads((await definitions(peer, "order"))["order"].input_schema_json)["properties"] == {
        "order_id": {"type": "string"},
        "cents": {"type": "integer"},
        "state": {"type": "string", "enum": ["STATE_NEW", "STATE_PAID"]},
        "due": {"type": "string", "format": "date-time"},
        "gift": {"type": "boolean"},
        "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
        "parts": {"type": "array", "items": {"type": "object", "description": "A nested Order"}},
        "weight": {"type": "number"},
    }
    order = {"order_id": "7", "due": "2030-01-02T03:04:05Z", "gift": True, "counts": {"a": 1}}
    sent = {**order, "cents": 2**53 + 1, "customerId": "bob"}
    expected = {**order, "cents": str(2**53 + 1), "customer_id": "ann", "state": "STATE_NEW", "parts": []}
    assert json.loads(await result(traced(peer), "order", sent, call_id="key")) == expected
    assert (shop.calls[0]["x-key"], shop.calls[0]["idempotency-key"]) == ("secret", "key")
    assert TRACE in shop.calls[0]["traceparent"]
    for bad in ({"due": "soon"}, {"cents": 2**70}, {"weight": 10**400}, {"parts": [{"nope": 1}]}, {"nope": 1}):
        assert "Bad arguments" in await error(peer, "order", bad)
    assert len(shop.calls) == 1


async def test_what_each_failure_means(start_mesh, shop):
    await shop.start()
    peer = (await start_mesh("tool", tools={"grpc": [shop.tool()]})).peer()
    assert await error(peer, "order", {"order_id": "NOT_FOUND"}) == "NOT_FOUND: as asked"
    for code in ("INTERNAL", "UNAVAILABLE"):
        assert (await call(peer, "order", {"order_id": code})).outcome_unknown
    assert "was cut" in await result(peer, "order", {"order_id": "huge", "cents": 9_000_000})
    assert "left out" in await result(peer, "order", {"order_id": "huge", "cents": 68_000_000})
    assert f"seconds: {2**62}" in await result(peer, "order", {"order_id": "never"})
    assert len(shop.calls) == 6
    await shop.server.stop(None)
    assert "Could not connect" in await error(peer, "order")
    assert not (await statuses(peer))["order"].healthy


async def test_what_cannot_be_a_tool(start_mesh, shop, descriptor_set):
    await shop.start(reflects=False)
    for settings, words in [
        ({"method": "shop.v1.Orders/WatchOrder"}, "only a unary method"),
        ({"method": "shop.v1.Orders/Nope"}, "no method shop.v1.Orders/Nope"),
        ({"bind": {"customer": "user"}}, "'customer', which is not a field"),
        ({"descriptor_set": HERE / "shop.proto"}, "not a binary descriptor set"),
        ({"descriptor_set": HERE / "absent"}, "No such file"),
    ]:
        with pytest.raises(StartupError, match=f"'order'.*{words}"):
            await start_mesh("tool", tools={"grpc": [shop.tool(**{"descriptor_set": descriptor_set, **settings})]})
    mesh = await start_mesh("tool", tools={"grpc": [shop.tool()]})
    with refused("UNAVAILABLE", "descriptor_set"):
        await definitions(mesh, "order")


async def test_reflection_never_trips_over_the_refusal_of_its_newer_version():
    server = grpc.server(ThreadPoolExecutor())
    reflection.enable_server_reflection([reflection.SERVICE_NAME], server)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}") as channel:
        server.start()
        assert all([await reflect(channel, reflection.SERVICE_NAME, {}) for _ in range(100)])
    server.stop(None)
