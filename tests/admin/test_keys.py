import asyncio
import json
import time

import pytest

from runyard.kit import auth
from runyard.kit.mesh_tokens import MeshTokens
from runyard.orchestrator.admin import sign_in
from runyard.v1 import admin_pb2 as pb
from runyard.v1.access_pb2 import ROLE_ADMIN, ROLE_MEMBER
from runyard.v1.run_pb2 import CreateRunRequest
from tests.support.mesh import Stubs, refused
from tests.support.provider import Turn
from tests.support.runs import until


@pytest.fixture(autouse=True)
def no_key_cache(monkeypatch):
    monkeypatch.setattr(auth, "CACHE_SECONDS", 0)


@pytest.fixture
async def mesh(start_mesh, stores):
    return await start_mesh("orchestrator", **stores)


async def create(stubs, **request):
    return await stubs.admin.CreateApiKey(pb.CreateApiKeyRequest(**request))


async def who(mesh, secret):
    return await Stubs(mesh.channel, secret).admin.WhoAmI(pb.WhoAmIRequest())


async def audited(stubs, **request):
    return (await stubs.admin.ListAuditEvents(pb.ListAuditEventsRequest(**request))).events


async def test_keys_stay_within_their_tenant_but_for_the_root_key(mesh):
    home, boss = await create(mesh, user="ann"), await mesh.user("boss", "admin", "acme")
    made = await create(boss, user="bob", name="laptop")
    assert await who(mesh, made.secret) == pb.WhoAmIResponse(tenant="acme", user="bob", role=ROLE_MEMBER)
    listed = await boss.admin.ListApiKeys(pb.ListApiKeysRequest())
    assert [key.user for key in listed.keys] == ["bob", "boss"]
    assert listed == await mesh.admin.ListApiKeys(pb.ListApiKeysRequest(tenant="acme"))

    with refused("PERMISSION_DENIED", "root key"):
        await create(boss, tenant="default", user="spy")
    with refused("PERMISSION_DENIED", "root key"):
        await boss.admin.ListApiKeys(pb.ListApiKeysRequest(tenant="default"))
    with refused("NOT_FOUND"):
        await boss.admin.RevokeApiKey(pb.RevokeApiKeyRequest(id=home.key.id))
    with refused("PERMISSION_DENIED"):
        await create(Stubs(mesh.channel, made.secret), user="bob", role=ROLE_ADMIN)
    for seconds in (1, 2**62):
        with refused("INVALID_ARGUMENT", "expire_time"):
            await create(mesh, user="ann", expire_time={"seconds": seconds})

    first, again = [await mesh.admin.RevokeApiKey(pb.RevokeApiKeyRequest(id=made.key.id)) for _ in range(2)]
    assert first == again
    with refused("UNAUTHENTICATED"):
        await who(mesh, made.secret)
    assert [(event.actor, event.action) for event in await audited(boss)] == [
        ("root", "key.revoke"),
        ("boss", "key.create"),
        ("root", "key.create"),
    ]


async def test_the_audit_log_is_searched_as_plain_text(mesh):
    await create(mesh, user="100%_Sure")
    made = await create(mesh, user="1000 sure")
    await mesh.admin.RevokeApiKey(pb.RevokeApiKeyRequest(id=made.key.id))
    revoked, created, first = await audited(mesh, action="key.", actor="root")
    assert json.loads(first.details_json) == {
        "tenant": "default",
        "user": "100%_Sure",
        "role": "ROLE_MEMBER",
        "name": "",
    }
    assert await audited(mesh, query="%_sure") == [first]
    assert await audited(mesh, query=made.key.id, action="key.rev") == [revoked]
    assert await audited(mesh, since=created.time) == [revoked, created]
    assert await audited(mesh, until=created.time) == [first]
    assert await audited(mesh, actor="roo") == await audited(mesh, query=made.secret) == []


async def test_a_sign_in_code_works_once_and_not_for_long(mesh, monkeypatch):
    async def use(code):
        return await Stubs(mesh.channel, "").admin.SignIn(pb.SignInRequest(code=code))

    code = sign_in.sign_in_code(mesh.process.tokens)
    outcomes = await asyncio.gather(*(use(code) for _ in range(4)), return_exceptions=True)
    [made] = [outcome for outcome in outcomes if not isinstance(outcome, Exception)]
    assert await who(mesh, made.secret) == pb.WhoAmIResponse(tenant="default", user="root", role=ROLE_ADMIN)
    assert made.key.expire_time.seconds == pytest.approx(time.time() + 12 * 3600, abs=600)
    with refused("PERMISSION_DENIED"):
        await create(Stubs(mesh.channel, made.secret), tenant="acme", user="spy")

    foreign = sign_in.sign_in_code(MeshTokens("another secret", []))
    monkeypatch.setattr(sign_in, "CODE_MINUTES", -1)
    for bad in (code, foreign, sign_in.sign_in_code(mesh.process.tokens), "", "é\0.." * 9999):
        with refused("UNAUTHENTICATED", "BAD_SIGN_IN_CODE"):
            await use(bad)


async def test_revoking_a_key_ends_its_open_streams(start_mesh, provider):
    provider.script = [Turn("thinking", hold=asyncio.Event())]
    mesh = await start_mesh(**provider.settings)
    made = await create(mesh, user="ann")
    stream = Stubs(mesh.channel, made.secret).orchestrator.StreamRun(CreateRunRequest(input="hi"))
    await until(stream, "text_delta")
    await mesh.admin.RevokeApiKey(pb.RevokeApiKeyRequest(id=made.key.id))
    with refused("UNAUTHENTICATED", "revoked"):
        await until(stream, "run_finished")
