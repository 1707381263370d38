"""Protobuf descriptors: fetched by reflection, and turned into JSON Schema."""

from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import FieldDescriptor, MethodDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

Files = dict[str, FileDescriptorProto]

# Messages nest deeper than this only in the check that protobuf itself makes.
MAX_SCHEMA_DEPTH = 5
SCALARS = {
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    FieldDescriptor.CPPTYPE_DOUBLE: "number",
    FieldDescriptor.CPPTYPE_FLOAT: "number",
    FieldDescriptor.CPPTYPE_STRING: "string",
}
WELL_KNOWN: dict[str, dict[str, str]] = {
    "google.protobuf.Any": {"type": "object"},
    "google.protobuf.Duration": {"type": "string", "description": "Seconds, such as 1.5s"},
    "google.protobuf.FieldMask": {"type": "string", "description": "Field paths in camelCase, joined by commas"},
    "google.protobuf.ListValue": {"type": "array"},
    "google.protobuf.Struct": {"type": "object"},
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Value": {},
}


async def reflect(channel: grpc.aio.Channel, service: str, metadata: Mapping[str, str], version: str = "v1") -> Files:
    """The service's file and all that it imports. The two versions of reflection differ only in name."""
    # One request a call. On a two-way stream, a write that races a quick refusal turns its status into INTERNAL.
    stream: Any = channel.unary_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    files: Files = {}

    async def ask(request: ServerReflectionRequest) -> None:
        async for response in stream(request, metadata=tuple(metadata.items())):
            for data in response.file_descriptor_response.file_descriptor_proto:
                file = FileDescriptorProto.FromString(data)
                files[file.name] = file

    try:
        await ask(ServerReflectionRequest(file_containing_symbol=service))
    except grpc.aio.AioRpcError as failure:
        if failure.code() != grpc.StatusCode.UNIMPLEMENTED or version != "v1":
            raise
        return await reflect(channel, service, metadata, "v1alpha")
    asked: set[str] = set()
    while missing := {name for file in files.values() for name in file.dependency} - files.keys() - asked:
        asked.add(name := missing.pop())
        await ask(ServerReflectionRequest(file_by_filename=name))
    return files


def find_method(files: Files, service: str, name: str) -> MethodDescriptor:
    """Raises ValueError with the cause."""
    pool, waiting = DescriptorPool(), dict(files)

    def add(file_name: str) -> None:
        if file := waiting.pop(file_name, None):
            for dependency in file.dependency:
                add(dependency)
            pool.Add(file)

    try:
        for file_name in files:
            add(file_name)
        method: MethodDescriptor = pool.FindServiceByName(service).methods_by_name[name]
    except KeyError:
        raise ValueError(f"there is no method {service}/{name}") from None
    except TypeError as error:
        raise ValueError(f"the descriptors are incomplete; they must include their imports ({error})") from None
    if method.client_streaming or method.server_streaming:
        raise ValueError(f"{service}/{name} streams, and only a unary method can be a tool")
    return method


def message_schema(message: Any, above: tuple[str, ...] = ()) -> dict[str, Any]:
    """The message as protobuf's JSON mapping reads it, with its fields' own names."""
    if message.full_name in WELL_KNOWN:
        return WELL_KNOWN[message.full_name]
    if message.file.name == "google/protobuf/wrappers.proto":
        return _value_schema(message.fields[0], above)
    if message.full_name in above or len(above) == MAX_SCHEMA_DEPTH:
        return {"type": "object", "description": f"A nested {message.name}"}
    properties = {field.name: _field_schema(field, (*above, message.full_name)) for field in message.fields}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _field_schema(field: Any, above: tuple[str, ...]) -> dict[str, Any]:
    if field.message_type and field.message_type.GetOptions().map_entry:
        values = _value_schema(field.message_type.fields_by_name["value"], above)
        return {"type": "object", "additionalProperties": values}
    schema = _value_schema(field, above)
    return {"type": "array", "items": schema} if field.is_repeated else schema


def _value_schema(field: Any, above: tuple[str, ...]) -> dict[str, Any]:
    if field.message_type:
        return message_schema(field.message_type, above)
    if field.enum_type:
        return {"type": "string", "enum": [value.name for value in field.enum_type.values]}
    if field.type == FieldDescriptor.TYPE_BYTES:
        return {"type": "string", "contentEncoding": "base64"}
    return {"type": SCALARS.get(field.cpp_type, "integer")}
