"""Serves an RPC from its descriptor: credential, access, validation, trace and errors, in that order.

A servicer has one method for each RPC, taking `(request, caller)`. If the RPC streams its replies, it is
an async generator or returns one. It gets an async iterator if it streams its requests.
"""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext
from typing import Any

import grpc
import protovalidate
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.trace import SpanKind

from runyard.kit.allocator import make_room_for
from runyard.kit.auth import Authenticator, authorize
from runyard.kit.errors import STATUS_DETAILS, InvalidArgument, Outage, RunyardError, Unauthenticated, to_status
from runyard.kit.identity import NOBODY, Caller
from runyard.kit.reloading import Reloadable
from runyard.kit.rpc.arrivals import Arrivals, carries_files, read_request, weight_of
from runyard.kit.sharing import working_for
from runyard.kit.telemetry import Tracer
from runyard.v1 import access_pb2

log = logging.getLogger(__name__)

# A larger request is told only of its first problem, since it may have thousands.
MAX_EXPLAINED_BYTES = 16 * 1024

_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def access_of(method: MethodDescriptor) -> access_pb2.Access.ValueType:
    extensions: Any = method.GetOptions().Extensions
    return access_pb2.Access.ValueType(extensions[access_pb2.access])


def violations_of(message: Message, first_only: bool = False) -> dict[str, str]:
    """What breaks the message's protovalidate rules, by field path."""
    fields = {}
    for violation in protovalidate.collect_violations(message, fail_fast=first_only):
        elements = violation.proto.field.elements if violation.proto.field else []
        path = ".".join(e.field_name + (f"[{e.subscript.value}]" if e.subscript else "") for e in elements)
        fields[path] = violation.proto.message
    return fields


def _parse(kind: type[Message], data: bytes) -> Message:
    try:
        request = kind.FromString(data)
    except DecodeError:
        raise InvalidArgument("BAD_REQUEST", f"the request is not a valid {kind.__name__}") from None
    make_room_for(len(data))
    if fields := violations_of(request, first_only=len(data) > MAX_EXPLAINED_BYTES):
        message = "; ".join(f"{field}: {problem}" for field, problem in fields.items())
        raise InvalidArgument("BAD_REQUEST", message, fields=fields)
    return request


class OpenStreams:
    """Ends streams whose credential has been revoked or has expired."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._deadlines: dict[asyncio.Timeout, str] = {}

    @contextmanager
    def guard(self, deadline: asyncio.Timeout, authorization: str) -> Iterator[None]:
        self._deadlines[deadline] = authorization
        try:
            yield
        finally:
            del self._deadlines[deadline]

    async def recheck(self) -> None:
        for authorization in set(self._deadlines.values()):
            try:
                await self._authenticator.authenticate(authorization)
            except Outage:
                continue
            except Unauthenticated:
                for deadline, held in self._deadlines.items():
                    if held == authorization and not deadline.expired():
                        deadline.reschedule(0)


class Handlers:
    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self.streams = OpenStreams(authenticator)

    def for_service(self, service: ServiceDescriptor, servicer: object, tracer: Tracer) -> grpc.GenericRpcHandler:
        methods: Any = service.methods
        return grpc.method_handlers_generic_handler(
            service.full_name, {method.name: self._handler(method, servicer, tracer) for method in methods}
        )

    def _handler(self, method: MethodDescriptor, servicer: object, tracer: Tracer) -> Any:
        access, kind = access_of(method), GetMessageClass(method.input_type)
        service = method.containing_service.full_name
        name = f"{service}/{method.name}"
        attributes = {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method.name}
        # Served as if it streamed its requests, which is the same on the wire and leaves the reading to us.
        read_by_us = carries_files(method.input_type) and not method.client_streaming
        arrivals = Arrivals(method.input_type) if read_by_us else None

        def parse(data: bytes, caller: Caller) -> Message:
            if not (arrivals or caller.mesh):
                weight_of(method.input_type, data)
            return _parse(kind, data)

        async def parse_each(stream: AsyncIterator[bytes], caller: Caller) -> AsyncIterator[Message]:
            async for data in stream:
                yield parse(data, caller)

        async def begin(implementation: Any, received: Any, context: Any, caller: Caller) -> Any:
            """Gives the reply, or the stream of them. That outlasts the request, which may be large."""
            turn: AbstractContextManager[None] = nullcontext()
            if arrivals and caller.mesh:
                received = await read_request(context)
            elif arrivals:
                received, turn = await arrivals.read(context)
            with turn:
                received = parse_each(received, caller) if method.client_streaming else parse(received, caller)
                result = implementation(received, caller)
                return await result if inspect.isawaitable(result) else result

        async def respond(implementation: Any, received: Any, context: Any, metadata: dict[str, str]) -> Any:
            caller, authorization = NOBODY, metadata.get("authorization", "")
            if access != access_pb2.ACCESS_PROOF:
                caller = await self._authenticator.authenticate(authorization, metadata.get("runyard-user", ""))
                authorize(caller, access)
            working_for.set((caller.tenant, caller.user))
            if not (method.server_streaming or method.client_streaming):
                return await begin(implementation, received, context, caller)
            try:
                async with asyncio.timeout(None) as deadline:
                    with nullcontext() if caller.mesh else self.streams.guard(deadline, authorization):
                        if not method.server_streaming:
                            return await begin(implementation, received, context, caller)
                        async with aclosing(await begin(implementation, received, context, caller)) as responses:
                            async for response in responses:
                                await context.write(response)
            except TimeoutError:
                if deadline.expired():
                    raise Unauthenticated("BAD_CREDENTIAL", "the credential has expired or been revoked") from None
                raise
            return None

        async def handle(received: Any, context: Any) -> Any:
            metadata = dict(context.invocation_metadata())
            with tracer.span(name, attributes, kind=SpanKind.SERVER, parent=metadata.get("traceparent", "")) as span:
                try:
                    with servicer.current if isinstance(servicer, Reloadable) else nullcontext(servicer) as current:
                        return await respond(getattr(current, method.name), received, context, metadata)
                except RunyardError as error:
                    # Its traceback holds this frame, and that cycle would keep the request in memory.
                    failure = error.with_traceback(None)
                except (grpc.aio.InternalError, asyncio.InvalidStateError):
                    return None  # The caller left while a reply was being written.
                except Exception:
                    log.exception("%s failed", name)
                    failure = RunyardError("INTERNAL", "an internal error; the server's log has the cause")
                span.set_attributes({"error.type": failure.reason, "rpc.grpc.status_code": failure.code.value[0]})
            del received  # gRPC keeps the traceback of an abort, and so this frame, in a cycle.
            status = to_status(failure)
            return await context.abort(failure.code, status.message, ((STATUS_DETAILS, status.SerializeToString()),))

        return _HANDLER_KINDS[method.client_streaming or read_by_us, method.server_streaming](
            handle, response_serializer=GetMessageClass(method.output_type).SerializeToString
        )
