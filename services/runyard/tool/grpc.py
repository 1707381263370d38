"""Any unary gRPC method as a tool."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import json_format, text_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import ChannelConnectivity, StatusCode

from runyard.ext import OutcomeUnknown, Tool, ToolError
from runyard.kit.rpc.transport import LOCAL_OPTIONS, MAX_MESSAGE_BYTES
from runyard.kit.settings.tool import GrpcTool
from runyard.kit.sharing import offload
from runyard.tool.calls import Call, ServerFailure, Unauthorized
from runyard.tool.descriptors import Files, find_method, message_schema, reflect
from runyard.tool.entries import Entry, policy_of, revealed
from runyard.tool.remote import CONNECT_SECONDS, Remote, Surroundings
from runyard.v1.message_pb2 import EFFECT_WRITE

REFRESH_SECONDS = 60
CONNECTING = (ChannelConnectivity.IDLE, ChannelConnectivity.CONNECTING)
# Without a pool of its own, a new channel would share an old one's connection.
OPTIONS = [*LOCAL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
# As a 4xx does, these say that nothing was done.
REFUSALS = {
    StatusCode.ABORTED,
    StatusCode.ALREADY_EXISTS,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.OUT_OF_RANGE,
    StatusCode.PERMISSION_DENIED,
    StatusCode.UNIMPLEMENTED,
}
# RESOURCE_EXHAUSTED is in neither set: a server also says it when it has done the work and cannot send the reply.
BREAKS = {StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED, StatusCode.UNAVAILABLE}
# json_format lets the built-in ones through, as for a huge number or an Any of a type that it does not know.
CANNOT_CONVERT = (json_format.Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def _result(reply: Message, pool: Any) -> object:
    """The call has succeeded, so a reply that has no JSON form is given as text."""
    try:
        return json_format.MessageToDict(
            reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True, descriptor_pool=pool
        )
    except CANNOT_CONVERT:
        return text_format.MessageToString(reply, as_utf8=True)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None


class GrpcRemote(Remote):
    origin = "grpc"

    def __init__(self, surroundings: Surroundings, settings: GrpcTool) -> None:
        super().__init__(surroundings, settings)
        self._settings = settings
        self._service, self._method = settings.method.lstrip("/").split("/")
        self._metadata = revealed(settings.headers)
        self._tls = None
        if settings.tls or settings.ca_file:
            self._tls = grpc.ssl_channel_credentials(_read(settings.ca_file) if settings.ca_file else None)
        self._shared = self._new_channel()
        if settings.descriptor_set:
            self.learns = False
            try:
                self._learn(
                    {file.name: file for file in FileDescriptorSet.FromString(_read(settings.descriptor_set)).file}
                )
            except DecodeError:
                raise ValueError(f"{settings.descriptor_set} is not a binary descriptor set") from None
        else:
            self.check_every(REFRESH_SECONDS)

    def _learn(self, files: Files) -> None:
        method = find_method(files, self._service, self._method)
        if strays := self._settings.bind.keys() - method.input_type.fields_by_name.keys():
            raise ValueError(f"bind names {min(strays)!r}, which is not a field of {method.input_type.full_name}")
        tool = Tool(
            name=self.name,
            description=self._settings.description or f"Calls {method.full_name}.",
            input_schema=message_schema(method.input_type),
            run=partial(self._call, method),
            **policy_of(self._settings),
        )
        address = f"gRPC {self._settings.target} {self._service}/{self._method}"
        self.entries = {tool.name: Entry(tool, self.origin, address, self.credential)}

    async def refresh(self, granted: Mapping[str, str]) -> None:
        try:
            async with self._connected(fresh=True) as channel, asyncio.timeout(CONNECT_SECONDS):
                if self.learns:
                    files = await reflect(channel, self._service, {**self._metadata, **granted})
                    await asyncio.to_thread(self._learn, files)
        except (grpc.aio.AioRpcError, TimeoutError, DecodeError) as error:
            cause = error.code().name if isinstance(error, grpc.aio.AioRpcError) else type(error).__name__
            failure = Unauthorized if cause == "UNAUTHENTICATED" else ToolError
            raise failure(f"The server's reflection failed ({cause}); turn it on, or set descriptor_set.") from None
        except ValueError as error:
            raise ToolError(str(error)) from None

    async def _call(self, method: MethodDescriptor, arguments: dict[str, Any], call: Call) -> object:
        pool: Any = method.containing_service.file.pool
        request = GetMessageClass(method.input_type)()
        try:
            await offload(json_format.ParseDict, arguments, request, descriptor_pool=pool)
        except CANNOT_CONVERT as error:
            raise ToolError(f"Bad arguments for {self.name}: {error}") from None
        metadata = tuple((self._metadata | call.headers()).items())
        # As over HTTP, a write never risks a connection that the server has just closed.
        async with self._connected(fresh=call.effect == EFFECT_WRITE) as channel:
            send: Any = channel.unary_unary(f"/{self._service}/{self._method}")
            try:
                reply = await send(request.SerializeToString(), metadata=metadata)
            except grpc.aio.AioRpcError as failure:
                code, details = failure.code(), failure.details() or ""
                if code == StatusCode.RESOURCE_EXHAUSTED and f"vs. {MAX_MESSAGE_BYTES})" in details:
                    return f"[The result was left out: it is longer than {MAX_MESSAGE_BYTES} bytes.]"
                if code == StatusCode.UNAUTHENTICATED:
                    raise Unauthorized(f"{code.name}: {details}") from None
                kind = ToolError if code in REFUSALS else OutcomeUnknown if code in BREAKS else ServerFailure
                raise kind(f"{code.name}: {details}") from None
        return await offload(_result, GetMessageClass(method.output_type).FromString(reply), pool)

    def _new_channel(self) -> grpc.aio.Channel:
        if self._tls:
            return grpc.aio.secure_channel(self._settings.target, self._tls, OPTIONS)
        return grpc.aio.insecure_channel(self._settings.target, OPTIONS)

    @asynccontextmanager
    async def _connected(self, *, fresh: bool) -> AsyncIterator[grpc.aio.Channel]:
        """Connects first, since a failed call does not say whether it was sent."""
        if not fresh and self._shared.get_state(try_to_connect=True) == ChannelConnectivity.READY:
            yield self._shared
            return
        async with self._new_channel() as channel:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.connect_seconds(self._settings.timeout_seconds)):
                    while (state := channel.get_state(try_to_connect=True)) in CONNECTING:
                        await channel.wait_for_state_change(state)
            if state != ChannelConnectivity.READY:
                raise ToolError("Could not connect to the gRPC server.")
            yield channel

    async def aclose(self) -> None:
        await super().aclose()
        await self._shared.close()
