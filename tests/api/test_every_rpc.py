"""Walks the descriptors, so that a new RPC is covered by itself."""

import random

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from runyard.kit.rpc.handlers import access_of
from runyard.v1 import access_pb2 as access
from tests.api.walk import ALLOWED, METHODS, attempt, filled
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import Stubs
from tests.support.runs import apply

ROOT_KEY_ONLY = {"RotateDataKey"}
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
                allowed = role in ALLOWED[access_of(method)] and method.name not in ROOT_KEY_ONLY
                assert (status == "PERMISSION_DENIED") != allowed, (method.name, role)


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
