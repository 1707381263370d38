"""The two clients. The blocking one runs the same coroutines over blocking gRPC, so they never suspend."""

import asyncio
import copy
import functools
import inspect
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from runyard.client.calls import Calls
from runyard.client.connection import STUBS, SignedChannel, Tls, credential, open_channels
from runyard.client.link import GrpcLink

if TYPE_CHECKING:
    from runyard.v1 import (
        admin_pb2_grpc,
        agents_pb2_grpc,
        cases_pb2_grpc,
        memory_pb2_grpc,
        orchestrator_pb2_grpc,
        retrieval_pb2_grpc,
        router_pb2_grpc,
        tool_pb2_grpc,
    )

P = ParamSpec("P")
T = TypeVar("T")


class _AsyncLink(GrpcLink):
    async def _reply(self, call: Any) -> Any:
        return await call

    async def _next(self, call: Any) -> Any:
        return await call.read() or None

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def invoke(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        result = await asyncio.to_thread(functools.partial(function, **arguments))
        return await result if inspect.isawaitable(result) else result


class _BlockingLink(GrpcLink):
    async def _reply(self, call: Any) -> Any:
        return call

    async def _next(self, call: Any) -> Any:
        return next(call, None)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def invoke(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        result = function(**arguments)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


class _Connected:
    _grpc: Any
    _link_type: type[GrpcLink]
    orchestrator: Any

    def __init__(
        self,
        server: str | None = None,
        api_key: str | None = None,
        *,
        user: str | None = None,
        tls: Tls | bool | None = None,
        peers: Mapping[str, str] | None = None,
        retry_seconds: float = 10,
        reconnect_seconds: float = 300,
    ) -> None:
        """
        :param server: `HOST:PORT`. By default RUNYARD_SERVER, else 127.0.0.1:50051.
        :param api_key: A key or a JWT. By default RUNYARD_API_KEY.
        :param user: Whom a service or admin key acts for.
        :param tls: By default, on for any address but loopback.
        :param peers: The address of each service that runs apart from `server`.
        :param retry_seconds: How long a call is tried again, where that is safe.
        :param reconnect_seconds: How long a run's broken stream is tried again.
        """
        self._api_key, self._retry_seconds, self._reconnect_seconds = api_key, retry_seconds, reconnect_seconds
        self._channels = open_channels(self._grpc, server, peers or {}, tls)
        self._sign(user)

    def _sign(self, user: str | None) -> None:
        metadata = credential(self._api_key, user)
        for name, (stub, service) in STUBS.items():
            channel: Any = SignedChannel(self._channels[service], metadata)
            setattr(self, name, stub(channel))
        self._link = self._link_type(self.orchestrator, self._retry_seconds, self._reconnect_seconds)

    def acting_for(self, user: str) -> Self:
        """A client for one user of a service or admin key. It shares this one's connections."""
        other = copy.copy(self)
        other._sign(user or "")
        return other


class AsyncClient(_Connected, Calls):
    _grpc = grpc.aio
    _link_type = _AsyncLink
    orchestrator: "orchestrator_pb2_grpc.OrchestratorServiceAsyncStub"
    agents: "agents_pb2_grpc.AgentServiceAsyncStub"
    cases: "cases_pb2_grpc.CaseServiceAsyncStub"
    admin: "admin_pb2_grpc.AdminServiceAsyncStub"
    retrieval: "retrieval_pb2_grpc.RetrievalServiceAsyncStub"
    memory: "memory_pb2_grpc.MemoryServiceAsyncStub"
    router: "router_pb2_grpc.ModelRouterServiceAsyncStub"
    tool: "tool_pb2_grpc.ToolServiceAsyncStub"

    async def close(self) -> None:
        for channel in set(self._channels.values()):
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _BlockingCalls(Calls):
    def __init__(self, client: "Client") -> None:
        self.orchestrator, self.retrieval, self.tool = client.orchestrator, client.retrieval, client.tool
        self._link = client._link


def _finish(step: Coroutine[Any, Any, T]) -> T:
    try:
        step.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a blocking call suspended")


def _iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield _finish(items.asend(None))
    except StopAsyncIteration:
        return
    finally:
        _finish(items.aclose())


def _blocking(method: Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(method(_BlockingCalls(client), *args, **kwargs))

    return call


def _blocking_stream(
    method: Callable[Concatenate[Calls, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate["Client", P], Generator[T, None, None]]:
    @functools.wraps(method)
    def call(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        return _iterate(method(_BlockingCalls(client), *args, **kwargs))

    return call


class Client(_Connected):
    """Safe to share between threads."""

    _grpc = grpc
    _link_type = _BlockingLink
    orchestrator: "orchestrator_pb2_grpc.OrchestratorServiceStub"
    agents: "agents_pb2_grpc.AgentServiceStub"
    cases: "cases_pb2_grpc.CaseServiceStub"
    admin: "admin_pb2_grpc.AdminServiceStub"
    retrieval: "retrieval_pb2_grpc.RetrievalServiceStub"
    memory: "memory_pb2_grpc.MemoryServiceStub"
    router: "router_pb2_grpc.ModelRouterServiceStub"
    tool: "tool_pb2_grpc.ToolServiceStub"

    call = _blocking(Calls.call)
    pages = _blocking_stream(Calls.pages)
    start = _blocking(Calls.start)
    run = _blocking(Calls.run)
    get = _blocking(Calls.get)
    wait = _blocking(Calls.wait)
    stream = _blocking_stream(Calls.stream)
    watch = _blocking_stream(Calls.watch)
    follow = _blocking_stream(Calls.follow)
    steer = _blocking(Calls.steer)
    answer = _blocking(Calls.answer)
    send_event = _blocking(Calls.send_event)
    cancel = _blocking(Calls.cancel)
    connections = _blocking(Calls.connections)
    start_sign_in = _blocking(Calls.start_sign_in)
    finish_sign_in = _blocking(Calls.finish_sign_in)
    revoke_connection = _blocking(Calls.revoke_connection)
    rate = _blocking(Calls.rate)
    pending_approvals = _blocking(Calls.pending_approvals)
    waiting_for = _blocking(Calls.waiting_for)
    approve = _blocking(Calls.approve)
    decide = _blocking(Calls.decide)
    ingest = _blocking(Calls.ingest)
    search = _blocking(Calls.search)

    def close(self) -> None:
        for channel in set(self._channels.values()):
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
