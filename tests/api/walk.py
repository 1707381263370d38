"""Every RPC in the descriptors, and a way to call any of them."""

import grpc
from google.protobuf.message_factory import GetMessageClass

from runyard.v1 import access_pb2 as access
from runyard.v1 import (
    admin_pb2,
    agents_pb2,
    cases_pb2,
    memory_pb2,
    orchestrator_pb2,
    retrieval_pb2,
    router_pb2,
    tool_pb2,
)

MODULES = (admin_pb2, agents_pb2, cases_pb2, memory_pb2, orchestrator_pb2, retrieval_pb2, router_pb2, tool_pb2)
METHODS = [
    method
    for module in MODULES
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
ALLOWED = {
    access.ACCESS_MEMBER: {"member", "reviewer", "author", "service", "admin"},
    access.ACCESS_AUTHOR: {"author", "admin"},
    access.ACCESS_SERVICE: {"service", "admin"},
    access.ACCESS_ADMIN: {"admin"},
    access.ACCESS_MESH: set(),
}


async def attempt(stubs, method, *requests):
    """The status, and every byte that came back."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    data = [request.SerializeToString() for request in requests]
    send = stubs.channel.stream_stream(path)(iter(data), metadata=stubs.metadata, timeout=30)
    try:
        if method.name == "WatchRun":  # It lasts as long as its run.
            return "OK", await send.read()
        return "OK", b"".join([reply async for reply in send])
    except grpc.aio.AioRpcError as error:
        # gRPC's own client says this, and loses the status, when a refusal overtakes its next write.
        if error.details() == "Internal error from Core" and method.client_streaming:
            return await attempt(stubs, method, *requests)
        return error.code().name, error.details().encode()
    finally:
        send.cancel()


def filled(descriptor, choose, depth=0):
    """A message with whatever values `choose` gives for its fields. None leaves a field out."""
    values = {}
    for field in descriptor.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            key, value = (choose(part) for part in field.message_type.fields)
            value = None if key is None or value is None else {key: value}
        elif field.message_type:
            value = filled(field.message_type, choose, depth + 1) if depth < 4 and choose(field) else None
        else:
            value = choose(field)
        if value is not None:
            values[field.name] = [value] if field.is_repeated and not isinstance(value, dict) else value
    return GetMessageClass(descriptor)(**values)
