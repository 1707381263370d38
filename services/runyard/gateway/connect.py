"""The Connect protocol for every public RPC, driven by the descriptors."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError, ErrorDetail
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf import any_pb2, json_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from protobuf import wkt
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from runyard.gateway import bodies, protojson
from runyard.gateway.errors import retry_headers
from runyard.gateway.racing import while_connected
from runyard.gateway.upstream import METHODS, WAIT_RUN, Upstream, path_of
from runyard.kit.errors import RunyardError, to_status
from runyard.kit.rpc.arrivals import SMALL_BYTES, carries_files
from runyard.kit.rpc.handlers import access_of
from runyard.kit.sharing import offload
from runyard.v1.access_pb2 import ACCESS_PROOF

Context = RequestContext[Any, Any]


def routes(upstream: Upstream) -> list[Route]:
    return [Route(path_of(method), _Rpc(method, upstream), methods=["POST"]) for method in METHODS.values()]


class _Untouched:
    """A codec that leaves the work to the handler, which can await it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def name(self) -> str:
        return self._name

    def encode(self, message: bytes) -> bytes:
        return message

    def decode(self, data: bytes | bytearray, message_class: type[bytes]) -> bytes:
        return bytes(data)


class _Detail(ErrorDetail):
    """A detail with its JSON form beside it, for people who read errors with curl."""

    def __init__(self, packed: any_pb2.Any) -> None:
        super().__init__(wkt.Any(type_url=packed.type_url, value=packed.value))
        self._readable = wkt.Struct.from_json(json_format.MessageToJson(packed))

    def value(self, *_: object) -> Any:
        return self._readable


class _BlameTheFrame:
    """The library calls some bad frames its own fault. A service's errors differ in that they have details."""

    async def on_start(self, context: Context) -> None:
        pass

    async def on_end(self, token: None, context: Context, error: Exception | None) -> None:
        if isinstance(error, ConnectError) and error.code == Code.INTERNAL and not error.details:
            raise ConnectError(Code.INVALID_ARGUMENT, error.message)


@contextmanager
def _as_connect_error(context: Context) -> Iterator[None]:
    try:
        yield
    except RunyardError as error:
        status = to_status(error)
        context.response_headers.update(retry_headers(error))
        raise ConnectError(Code[error.code.name], status.message, map(_Detail, status.details)) from None


def _speaks_json(context: Context) -> bool:
    return "json" in context.request_headers["content-type"].partition(";")[0].lower()


class _Rpc(ConnectASGIApplication[None]):
    def __init__(self, method: MethodDescriptor, upstream: Upstream) -> None:
        self._method, self._upstream = method, upstream
        self._takes_credential = access_of(method) != ACCESS_PROOF
        uploads = self._takes_credential and carries_files(method.input_type)
        self._setting = "max_upload_bytes" if uploads else "max_body_bytes"
        self._limit: int = getattr(upstream.settings.http, self._setting)
        endpoint = self._endpoint()
        codecs: Any = [_Untouched("json"), _Untouched("proto")]
        interceptors: Any = [_BlameTheFrame()]
        super().__init__(
            service=None,
            endpoints=lambda _: {self.path: endpoint},
            read_max_bytes=self._limit,
            codecs=codecs,
            interceptors=interceptors,
        )

    @property
    def path(self) -> str:
        return path_of(self._method)

    def _endpoint(self) -> Any:
        info = partial(
            MethodInfo,
            name=self._method.name,
            service_name=self._method.containing_service.full_name,
            input=bytes,
            output=bytes,
            idempotency_level=IdempotencyLevel.UNKNOWN,
        )
        if self._method.server_streaming:
            return Endpoint.server_stream(info(stream_type=StreamType.SERVER_STREAM), self._server_stream)
        if self._method.client_streaming:
            return Endpoint.client_stream(info(stream_type=StreamType.CLIENT_STREAM), self._client_stream)
        return Endpoint.unary(info(stream_type=StreamType.UNARY), self._unary)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        family = "connect+" if self._method.server_streaming or self._method.client_streaming else ""
        bodies.check_content_type(request, f"application/{family}json", f"application/{family}proto")
        if self._takes_credential:
            await bodies.check_credential(request, self._upstream)
        unread: list[Message] = []
        if not self._method.client_streaming:
            body = await bodies.read_body(request, self._limit, f"http.{self._setting}")
            unread.append({"type": "http.request", "body": body})

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        serving = super().__call__(scope, replay, send)
        await (while_connected(receive, serving) if self._method is WAIT_RUN else serving)

    async def _decode(self, request: bytes, context: Context) -> bytes:
        if not _speaks_json(context):
            return request
        convert = partial(protojson.to_wire, GetMessageClass(self._method.input_type))
        return await bodies.from_json(request, self._upstream.settings.limits.json_depth, convert)

    async def _encode(self, reply: bytes, context: Context) -> bytes:
        if not _speaks_json(context):
            return reply
        message = GetMessageClass(self._method.output_type).FromString(reply)
        return protojson.to_json(message) if len(reply) <= SMALL_BYTES else await offload(protojson.to_json, message)

    async def _unary(self, request: bytes, context: Context) -> bytes:
        with _as_connect_error(context):
            request = await self._decode(request, context)
            return await self._encode(
                await self._upstream.send(self._method, request, context.request_headers), context
            )

    async def _server_stream(self, request: bytes, context: Context) -> AsyncIterator[bytes]:
        with _as_connect_error(context):
            request = await self._decode(request, context)
            async with aclosing(self._upstream.stream(self._method, request, context.request_headers)) as replies:
                async for reply in replies:
                    yield await self._encode(reply, context)

    async def _client_stream(self, requests: AsyncIterator[bytes], context: Context) -> bytes:
        with _as_connect_error(context):
            decoded = (await self._decode(request, context) async for request in requests)
            return await self._encode(
                await self._upstream.upload(self._method, decoded, context.request_headers), context
            )
