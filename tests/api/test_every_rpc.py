"""Walks the descriptors, so that a new RPC is covered by itself."""

import random

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from runyard.kit.rpc.handlers import access_of
from runyard.v1 import access_pb2 as access
from runyard.v1 import admin_pb2, agents_pb2, memory_pb2, orchestrator_pb2, retrieval_pb2, router_pb2, tool_pb2
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import Stubs
from tests.support.provider import call
from tests.support.runs import apply, create, finished, get, pending, reaches

MODULES = (admin_pb2, agents_pb2, memory_pb2, orchestrator_pb2, retrieval_pb2, router_pb2, tool_pb2)
METHODS = [
    method
    for module in MODULES
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
ALLOWED = {
    access.ACCESS_MEMBER: {"member", "reviewer", "service", "admin"},
    access.ACCESS_SERVICE: {"service", "admin"},
    access.ACCESS_ADMIN: {"admin"},
    access.ACCESS_MESH: set(),
}
HARD_TEXT = [
    "", " ", "a\0b", "'; DROP TABLE runs; --", "%_\\", "../../x", "@memories", "*",
    "é😀\u202e\uffff", "x" * 255, "😀" * 256,
    "x" * 70_000, "[" * 5000, "9" * 5000, '"\\ud800"', '{"a": 1e999}', '{"$ref": "#"}', "a@99999999999999999999", "a@²",
    "-1", "0000-00-00", "9999-12-31", "{}", "ann", "shop", "notes", "chat", "calculator", "default",
    "a.md", "image/png",
]  # fmt: skip
HARD_NUMBERS = {
    FieldDescriptor.CPPTYPE_INT32: [0, 1, 5, -1, 2**31 - 1],
    FieldDescriptor.CPPTYPE_INT64: [0, 1, -1, 2**31, 2**63 - 1, -(2**63)],
    FieldDescriptor.CPPTYPE_DOUBLE: [0, 0.5, 1e308, -1, float("nan"), float("inf")],
    FieldDescriptor.CPPTYPE_FLOAT: [0, float("nan")],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
    FieldDescriptor.CPPTYPE_ENUM: [0, 1, 2, 3, 99],
}


async def attempt(stubs, method, request):
    """The status, and every byte that came back."""
    path, data = f"/{method.containing_service.full_name}/{method.name}", request.SerializeToString()
    send = stubs.channel.stream_stream(path)(iter([data]), metadata=stubs.metadata, timeout=30)
    try:
        return "OK", b"".join([reply async for reply in send])
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.details().encode()


@pytest.fixture
async def mesh(start_mesh, provider, stores):
    async with ScriptedEmbeddings() as embeddings:
        provider.script = lambda _: "ok"
        yield await start_mesh(**embeddings.settings(**provider.settings), **stores, model_retries=0)


async def test_every_rpc_needs_a_credential_and_the_role_that_it_declares(mesh):
    callers = {role: await mesh.user(role, role) for role in ALLOWED[access.ACCESS_MEMBER]}
    for method in METHODS:
        request = GetMessageClass(method.input_type)()
        for key in (None, "ry_unknown", "mesh.forged", "a.b.c"):
            assert (await attempt(Stubs(mesh.channel, key), method, request))[0] == "UNAUTHENTICATED", method.name
        if access_of(method) != access.ACCESS_PROOF:
            for role, stubs in callers.items():
                status, _ = await attempt(stubs, method, request)
                assert (status == "PERMISSION_DENIED") == (role not in ALLOWED[access_of(method)]), (method.name, role)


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


async def test_no_rpc_shows_or_changes_what_belongs_to_another_user_or_tenant(mesh, provider):
    ann = await mesh.user("ann")
    await apply(mesh, name="shop", tools=["task_create"])
    provider.script = ["SECRET answer", call("task_create", "SECRET reason", title="SECRET task")]
    done = await finished(ann, await create(ann, "SECRET question", conversation_id="chat"))
    waiting = await create(ann, "SECRET request", agent="shop")
    [card] = await pending(ann, waiting)
    await reaches(ann, waiting, "WAITING")
    memory = await ann.memory.SaveMemory(memory_pb2.SaveMemoryRequest(text="SECRET fact"))
    header = {"collection": "notes", "name": "a.md"}
    await ann.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(header=header, data=b"SECRET fact"))
    provider.script = lambda body: str(body)

    async def holdings():
        return [
            await get(ann, waiting),
            await pending(ann, waiting),
            await ann.memory.GetConversation(memory_pb2.GetConversationRequest(id="chat")),
            await ann.memory.ListMemories(memory_pb2.ListMemoriesRequest()),
            await ann.retrieval.Search(retrieval_pb2.SearchRequest(collection="notes", query="fact")),
            await ann.retrieval.ListCollections(retrieval_pb2.ListCollectionsRequest()),
        ]

    before = await holdings()
    backend = await mesh.user("backend", "service")
    strangers = [await mesh.user("bob"), backend.acting_for("bob"), await mesh.user("eve", "admin", "other")]
    known = {"collection": "notes", "conversation_id": "chat", "name": "a.md", "query": "fact", "input": "fact"}
    known |= {
        "title": "mine",
        "run_id": waiting.id,
        "decision": 1,
        "tool": "memory_search",
        "arguments_json": '{"query":"fact"}',
    }
    for stranger in strangers:
        for method in METHODS:
            takes_id = "id" in method.input_type.fields_by_name
            for target in [done.id, waiting.id, card.id, memory.id, "chat"] if takes_id else [None]:
                for user in ("ann", None) if "user" in method.input_type.fields_by_name else [None]:
                    values = known | {"id": target, "user": user}
                    request = filled(
                        method.input_type,
                        lambda field, v=values: None if field.type == field.TYPE_BOOL else v.get(field.name),
                    )
                    status, replied = await attempt(stranger, method, request)
                    assert b"SECRET" not in replied, method.name
                    assert target in (None, "chat") or status in ("NOT_FOUND", "PERMISSION_DENIED"), method.name
    assert await holdings() == before


async def test_hard_input_never_gives_an_internal_error_or_a_hang(mesh, caplog):
    chance = random.Random(7)
    await apply(mesh, name="shop", tools=["calculator"])

    def choose(field):
        # Reranking would load a real model.
        if chance.random() < 0.45 or field.name == "rerank":
            return None
        if field.message_type:
            return True
        if field.cpp_type != field.CPPTYPE_STRING:
            return chance.choice(HARD_NUMBERS[field.cpp_type])
        text = chance.choice(HARD_TEXT)
        return text.encode() if field.type == field.TYPE_BYTES else text

    faults = []
    for method in (method for method in METHODS if access_of(method) != access.ACCESS_MESH):
        requests = (filled(method.input_type, choose) for _ in range(40))
        for request in {request.SerializeToString(): request for request in requests}.values():
            status, replied = await attempt(mesh, method, request)
            if status in ("UNKNOWN", "INTERNAL", "DEADLINE_EXCEEDED", "UNAVAILABLE"):
                faults.append((method.name, status, replied[:200], repr(request)[:300]))
    assert not faults
    assert not [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
