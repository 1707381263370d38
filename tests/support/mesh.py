"""A mesh in the test's own process, and stubs that call it over real gRPC."""

import asyncio
import functools
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import grpc
import pytest

from runyard.kit.errors import from_rpc
from runyard.kit.identity import Caller
from runyard.kit.rpc.transport import LOCAL_OPTIONS
from runyard.testing.mesh import serving
from runyard.v1 import (
    access_pb2,
    admin_pb2,
    admin_pb2_grpc,
    agents_pb2_grpc,
    cases_pb2_grpc,
    memory_pb2_grpc,
    orchestrator_pb2_grpc,
    retrieval_pb2_grpc,
    router_pb2_grpc,
    run_pb2,
    tool_pb2_grpc,
)

STUBS = {
    "admin": admin_pb2_grpc.AdminServiceStub,
    "agents": agents_pb2_grpc.AgentServiceStub,
    "cases": cases_pb2_grpc.CaseServiceStub,
    "memory": memory_pb2_grpc.MemoryServiceStub,
    "orchestrator": orchestrator_pb2_grpc.OrchestratorServiceStub,
    "retrieval": retrieval_pb2_grpc.RetrievalServiceStub,
    "router": router_pb2_grpc.ModelRouterServiceStub,
    "tool": tool_pb2_grpc.ToolServiceStub,
}


def role_named(name):
    return access_pb2.Role.Value(f"ROLE_{name.upper()}")


class Stubs:
    """Every service's stub with one credential attached: `await stubs.tool.ListTools(request)`."""

    def __init__(self, channel, key, acting_for=None):
        self.channel, self.key = channel, key
        self.metadata = [("authorization", f"Bearer {key}")] if key else []
        self.metadata += [("runyard-user", acting_for)] if acting_for else []
        for name, kind in STUBS.items():
            stub = kind(channel)
            for method, send in list(vars(stub).items()):
                setattr(stub, method, functools.partial(send, metadata=self.metadata))
            setattr(self, name, stub)

    def acting_for(self, user):
        return Stubs(self.channel, self.key, user)

    async def user(self, name, role="member", tenant="default"):
        """Stubs for a new API key."""
        request = admin_pb2.CreateApiKeyRequest(tenant=tenant, user=name, role=role_named(role))
        return Stubs(self.channel, (await self.admin.CreateApiKey(request)).secret)

    async def events(self, input="hi", **request):
        return [event async for event in self.orchestrator.StreamRun(run_pb2.CreateRunRequest(input=input, **request))]

    async def run(self, input="hi", **request):
        return (await self.events(input, **request))[-1].run_finished.run


class Mesh(Stubs):
    """Calls with the root key."""

    def __init__(self, process, channel, settings, stack):
        super().__init__(channel, process.root_key)
        self.process, self.settings, self.stop = process, settings, stack.aclose
        self.http = f"http://{process.http_address}"

    def peer(self, user="root", role="member", tenant="default"):
        """Stubs that call as another service would, with a mesh token."""
        return Stubs(self.channel, self.process.tokens.sign(Caller(tenant, user, role_named(role), user)))


@asynccontextmanager
async def running_mesh(*services, **values):
    async with AsyncExitStack() as stack:
        process, settings = await stack.enter_async_context(serving(*services, **values))
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(process.grpc_address, LOCAL_OPTIONS))
        yield Mesh(process, channel, settings, stack)


@contextmanager
def refused(code, *words):
    """Expects this status, with these words in its reason or message."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        yield caught
    said = f"{from_rpc(caught.value).reason}: {caught.value.details()}"
    assert caught.value.code().name == code, said
    for word in words:
        assert word in said


async def eventually(check, seconds=30):
    """Polls a function, async or not, until it gives something true."""
    async with asyncio.timeout(seconds):
        while True:
            value = check()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.03)
