"""Calls from one service to another, always over gRPC."""

from collections.abc import AsyncGenerator
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from runyard.kit.errors import FailedPrecondition, Outage, RunyardError, from_rpc
from runyard.kit.identity import Caller
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.rpc.transport import LOCAL_OPTIONS, peer_channel
from runyard.kit.settings import Settings
from runyard.kit.telemetry import traceparent
from runyard.v1 import (
    agents_pb2_grpc,
    memory_pb2_grpc,
    orchestrator_pb2_grpc,
    retrieval_pb2_grpc,
    router_pb2_grpc,
    tool_pb2_grpc,
)

Request = TypeVar("Request")
Response = TypeVar("Response")

if TYPE_CHECKING:
    from grpc.aio import UnaryStreamMultiCallable, UnaryUnaryMultiCallable


class Channels:
    """A channel to each service: the address in `peers`, or else this process."""

    def __init__(self, settings: Settings, local_services: frozenset[str], local_address: str) -> None:
        self._settings = settings
        self._local_services = local_services
        self._local_address = local_address
        self._open: dict[str, grpc.aio.Channel] = {}

    def get(self, service: str) -> grpc.aio.Channel:
        target: str | None = getattr(self._settings.peers, service)
        if not target and service not in self._local_services:
            raise FailedPrecondition(
                "NO_PEER", f"the {service} service does not run here, and peers.{service} is not set"
            )
        key = target or self._local_address
        if key not in self._open:
            self._open[key] = (
                peer_channel(target, self._settings.tls) if target else grpc.aio.insecure_channel(key, LOCAL_OPTIONS)
            )
        return self._open[key]

    async def close(self) -> None:
        for channel in self._open.values():
            await channel.close()


def _error_of(failure: grpc.aio.AioRpcError) -> RunyardError:
    error = from_rpc(failure)
    # A token can expire while a process is frozen, and in a rotation one replica may lag. Both pass.
    return Outage("PEER_UNAVAILABLE", error.message) if error.reason == "BAD_MESH_TOKEN" else error


class Peers:
    """Usage: `await peers.call(caller, peers.tool.CallTool, request)`. Failures are raised as RunyardError."""

    def __init__(self, channels: Channels, tokens: MeshTokens) -> None:
        self._channels = channels
        self._tokens = tokens

    @cached_property
    def router(self) -> "router_pb2_grpc.ModelRouterServiceAsyncStub":
        return router_pb2_grpc.ModelRouterServiceStub(self._channels.get("router"))

    @cached_property
    def tool(self) -> "tool_pb2_grpc.ToolServiceAsyncStub":
        return tool_pb2_grpc.ToolServiceStub(self._channels.get("tool"))

    @cached_property
    def retrieval(self) -> "retrieval_pb2_grpc.RetrievalServiceAsyncStub":
        return retrieval_pb2_grpc.RetrievalServiceStub(self._channels.get("retrieval"))

    @cached_property
    def memory(self) -> "memory_pb2_grpc.MemoryServiceAsyncStub":
        return memory_pb2_grpc.MemoryServiceStub(self._channels.get("memory"))

    @cached_property
    def agents(self) -> "agents_pb2_grpc.AgentServiceAsyncStub":
        return agents_pb2_grpc.AgentServiceStub(self._channels.get("orchestrator"))

    @cached_property
    def orchestrator(self) -> "orchestrator_pb2_grpc.OrchestratorServiceAsyncStub":
        return orchestrator_pb2_grpc.OrchestratorServiceStub(self._channels.get("orchestrator"))

    def _metadata(self, caller: Caller) -> tuple[tuple[str, str], ...]:
        return ("authorization", f"Bearer {self._tokens.sign(caller)}"), ("traceparent", traceparent())

    async def call(
        self, caller: Caller, method: "UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        try:
            return await method(request, metadata=self._metadata(caller))
        except grpc.aio.AioRpcError as failure:
            raise _error_of(failure) from None

    async def stream(
        self, caller: Caller, method: "UnaryStreamMultiCallable[Request, Response]", request: Request
    ) -> AsyncGenerator[Response, None]:
        """Use it with `aclosing`, so that leaving early cancels the call."""
        call = method(request, metadata=self._metadata(caller))
        responses: Any = aiter(call)
        try:
            async for response in responses:
                yield response
        except grpc.aio.AioRpcError as failure:
            raise _error_of(failure) from None
        finally:
            call.cancel()
            # gRPC's call and its unfinished iterator refer to each other, which would keep the request in memory.
            await responses.aclose()
