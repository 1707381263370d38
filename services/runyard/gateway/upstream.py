"""Calls to the services, with the HTTP caller's own credential."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from runyard.gateway.racing import unless
from runyard.kit.errors import InvalidArgument, Outage, from_rpc
from runyard.kit.node import Lifecycle
from runyard.kit.rpc.handlers import access_of
from runyard.kit.rpc.peers import Channels
from runyard.kit.settings import Settings
from runyard.kit.telemetry import traceparent
from runyard.v1 import (
    access_pb2,
    admin_pb2,
    agents_pb2,
    cases_pb2,
    memory_pb2,
    orchestrator_pb2,
    retrieval_pb2,
    router_pb2,
    tool_pb2,
)

# Which of the mesh's services hosts the gRPC services of each file.
_HOSTS: dict[Any, str] = {
    orchestrator_pb2.DESCRIPTOR: "orchestrator",
    agents_pb2.DESCRIPTOR: "orchestrator",
    cases_pb2.DESCRIPTOR: "orchestrator",
    admin_pb2.DESCRIPTOR: "orchestrator",
    router_pb2.DESCRIPTOR: "router",
    tool_pb2.DESCRIPTOR: "tool",
    retrieval_pb2.DESCRIPTOR: "retrieval",
    memory_pb2.DESCRIPTOR: "memory",
}
# Every RPC that a caller from outside may make, by `Service/Method`.
METHODS: dict[str, MethodDescriptor] = {
    f"{service.name}/{method.name}": method
    for file in _HOSTS
    for service in file.services_by_name.values()
    for method in service.methods
    if access_of(method) not in (access_pb2.ACCESS_MESH, access_pb2.ACCESS_UNSPECIFIED)
}
# The one unary call that may last for days.
WAIT_RUN = METHODS["OrchestratorService/WaitRun"]
# gRPC starts to refuse metadata at 8 KiB.
MAX_FORWARDED_BYTES = 7000


def path_of(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


def _stopping() -> Outage:
    return Outage("SHUTTING_DOWN", "this gateway is stopping; connect again to carry on")


def _metadata(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    forwarded = [(name, headers[name]) for name in ("authorization", "runyard-user") if name in headers]
    if sum(len(value) for _, value in forwarded) > MAX_FORWARDED_BYTES:
        raise InvalidArgument("BAD_HEADER", f"authorization and runyard-user pass {MAX_FORWARDED_BYTES} bytes")
    return [*forwarded, ("traceparent", traceparent())]


class Upstream:
    """Messages go through as bytes, so a binary caller's are never parsed here."""

    def __init__(self, settings: Settings, channels: Channels, lifecycle: Lifecycle) -> None:
        self.settings = settings
        self._channels = channels
        # Both are tasks, so that a stream can wait for either beside its next reply.
        self.draining = lifecycle.spawn(lifecycle.draining.wait())
        self.overdue = lifecycle.spawn(self._halfway_through_drain())

    async def _halfway_through_drain(self) -> None:
        await self.draining
        await asyncio.sleep(self.settings.drain_seconds / 2)

    def _start(self, method: MethodDescriptor, request: bytes | None, headers: Mapping[str, str]) -> Any:
        channel = self._channels.get(_HOSTS[method.containing_service.file])
        kind = "_".join("stream" if many else "unary" for many in (method.client_streaming, method.server_streaming))
        return getattr(channel, kind)(path_of(method))(request, metadata=_metadata(headers))

    async def send(self, method: MethodDescriptor, request: bytes, headers: Mapping[str, str]) -> bytes:
        call = self._start(method, request, headers)
        try:
            reply: bytes = await (unless(self.overdue, call, _stopping()) if method is WAIT_RUN else call)
        except grpc.aio.AioRpcError as failure:
            raise from_rpc(failure) from None
        return reply

    async def call(self, name: str, request: Message, headers: Mapping[str, str]) -> Any:
        reply = await self.send(METHODS[name], request.SerializeToString(), headers)
        return GetMessageClass(METHODS[name].output_type).FromString(reply)

    async def upload(self, method: MethodDescriptor, pieces: AsyncIterator[bytes], headers: Mapping[str, str]) -> bytes:
        """If the pieces break off, the call is cancelled, so that half a document is never taken for a whole one."""
        call = self._start(method, None, headers)
        try:
            # A service that has refused the call takes no more writes, and its reply says why.
            with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                async for piece in pieces:
                    await call.write(piece)
                await call.done_writing()
            reply: bytes = await call
        except grpc.aio.AioRpcError as failure:
            raise from_rpc(failure) from None
        finally:
            call.cancel()
        return reply

    async def replies(
        self, method: MethodDescriptor, request: bytes, headers: Mapping[str, str], *, patient: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """Use it with `aclosing`. It breaks off when the process starts to stop, or somewhat later if `patient`."""
        stop, call = self.overdue if patient else self.draining, self._start(method, request, headers)

        def break_off(_: object) -> None:
            call.cancel()

        stop.add_done_callback(break_off)
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:
                yield reply
        except grpc.aio.AioRpcError as failure:
            raise from_rpc(failure) from None
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too.
            if stop.done() and (task := asyncio.current_task()) and not task.cancelling():
                raise _stopping() from None
            raise
        finally:
            stop.remove_done_callback(break_off)
            call.cancel()

    async def stream(
        self, method: MethodDescriptor, request: bytes, headers: Mapping[str, str]
    ) -> AsyncGenerator[bytes, None]:
        """The same, with an empty reply whenever they have been quiet for a while."""

        async def read() -> bytes | None:
            return await anext(replies, None)

        async with aclosing(self.replies(method, request, headers)) as replies:
            while True:
                reading = asyncio.create_task(read())
                try:
                    while not (await asyncio.wait([reading], timeout=self.settings.http.keepalive_seconds))[0]:
                        yield b""
                except BaseException:
                    reading.cancel()
                    await asyncio.gather(reading, return_exceptions=True)
                    raise
                if (reply := reading.result()) is None:
                    return
                yield reply
