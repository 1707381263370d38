import asyncio
import base64
import hmac
import json
import time

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from pydantic import ValidationError
from ruamel.yaml import YAML

from runyard.kit import jwt_auth
from runyard.kit.errors import Outage, Unauthenticated
from runyard.kit.jwt_auth import JwtVerifier
from runyard.kit.settings import Settings
from runyard.kit.settings.auth import JwtIssuer
from runyard.kit.sql import open_database
from runyard.v1.admin_pb2 import CreateApiKeyRequest, WhoAmIRequest
from tests.support.mesh import Stubs, eventually, refused, role_named
from tests.support.pages import blocks
from tests.support.provider import HttpServer, Turn
from tests.support.runs import create, get, watch

SECRET = "a shared secret that is long enough"
SHARED = {"issuer": "one", "audience": "runyard", "secret": SECRET}
RSA, EC = rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP256R1())


def token(key=SECRET, algorithm="HS256", kid=None, **claims):
    claims = {"iss": "one", "aud": "runyard", "sub": "ada", "exp": time.time() + 600, **claims}
    payload = json.dumps({name: value for name, value in claims.items() if value is not None}).encode()
    return jwt.PyJWS().encode(payload, key, algorithm, {"kid": kid} if kid else None)


@pytest.fixture
async def verifier(tmp_path):
    async with open_database(Settings(data_dir=tmp_path)) as database:
        yield lambda *issuers: JwtVerifier(database, [JwtIssuer(**issuer) for issuer in issuers])


async def who(checker, text):
    caller, _ = await checker.verify(text)
    return caller.tenant, caller.user, caller.role


class Issuer(HttpServer):
    status = 200

    def publish(self, key, algorithm, kid):
        self.keys = [jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": kid}]

    async def respond(self, request, writer):
        self.send(writer, self.status, {"keys": self.keys})

    @property
    def settings(self):
        return {"issuer": "one", "audience": "runyard", "jwks_url": f"{self.url}/keys"}


@pytest.fixture
async def issuer():
    async with Issuer() as serving:
        serving.publish(EC, "ES256", "first")
        yield serving


@pytest.mark.parametrize(
    "changes",
    [
        *({name: None} for name in ("iss", "aud", "sub", "exp")),
        *({"exp": value} for value in (time.time() - 1, float("inf"), float("nan"), 10**400, "soon", [])),
        *({"sub": value} for value in ("", "root", "a\0", "\ud800", "x" * 257, ["ada"])),
        {"iss": "two"},
        {"iss": ["one"]},
        {"aud": "other"},
        {"nbf": time.time() + 10**6},
        {"is_anonymous": True},
        {"sts": "pending"},
        {"key": "another secret that is long enough"},
        {"key": None, "algorithm": "none"},
        {"key": EC, "algorithm": "ES256"},
    ],
    ids=lambda changes: "-".join(changes),
)
async def test_a_bad_token_is_refused(verifier, changes):
    with pytest.raises(Unauthenticated):
        await verifier(SHARED).verify(token(**changes))


@pytest.mark.parametrize("header", [b"", b"[]", b"[" * 4000, b'{"alg": []}', b'{"alg": "HS256", "kid": 1}', b"\xff"])
async def test_a_malformed_token_is_refused(verifier, header):
    with pytest.raises(Unauthenticated):
        await verifier(SHARED).verify(base64.urlsafe_b64encode(header).decode() + "." + token().partition(".")[2])


@pytest.mark.parametrize(
    ("key", "algorithm"),
    [(RSA, "RS256"), (RSA, "PS512"), (EC, "ES256"), (ed25519.Ed25519PrivateKey.generate(), "EdDSA")],
)
async def test_published_keys_are_accepted_but_never_as_a_shared_secret(verifier, issuer, key, algorithm):
    issuer.publish(key, algorithm, "first")
    issuer.keys.insert(0, {"kty": "oct", "k": "AAAA"})
    checker = verifier(issuer.settings)
    for kid in ("first", None):
        assert await who(checker, token(key, algorithm, kid)) == ("default", "ada", role_named("member"))
    public = key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    signed = token(kid="first").rpartition(".")[0]
    signature = base64.urlsafe_b64encode(hmac.digest(public, signed.encode(), "sha256")).decode().rstrip("=")
    with pytest.raises(Unauthenticated, match="algorithm"):
        await checker.verify(f"{signed}.{signature}")


async def test_a_new_key_is_fetched_at_once_but_fetches_are_rationed(verifier, issuer):
    checker = verifier(issuer.settings)
    await asyncio.gather(*(checker.verify(token(EC, "ES256", "first")) for _ in range(20)))
    assert len(issuer.received) == 1
    issuer.publish(RSA, "RS256", "second")
    await checker.verify(token(RSA, "RS256", "second"))
    for kid in ("first", *map(str, range(20))):
        with pytest.raises(Unauthenticated):
            await checker.verify(token(EC, "ES256", kid))
    assert len(issuer.received) <= 2 * jwt_auth.FETCHES


async def test_old_keys_outlast_an_outage_but_not_for_ever(verifier, issuer, monkeypatch):
    checker, signed = verifier(issuer.settings), token(EC, "ES256", "first")
    await checker.verify(signed)
    issuer.status = 500
    monkeypatch.setattr(jwt_auth, "REFRESH_SECONDS", 0)
    await checker.verify(signed)
    await eventually(lambda: len(issuer.received) == 2)
    await checker.verify(signed)
    monkeypatch.setattr(jwt_auth, "STALE_SECONDS", 0)
    with pytest.raises(Outage):
        await checker.verify(signed)


@pytest.mark.parametrize(
    ("example", "claims", "caller", "spoilt"),
    [
        (0, {"groups": ["x", "support-leads", {}]}, ("acme", "reviewer"), {"aud": "other"}),
        (
            1,
            {"aud": "authenticated", "app_metadata": {"tenant": "t", "role": "admin"}},
            ("t", "admin"),
            {"app_metadata": 1},
        ),
        (
            2,
            {"aud": None, "o": {"id": "org_1", "rol": "basic"}},
            ("org_1", "member"),
            {"azp": "https://other.example.com"},
        ),
    ],
)
async def test_the_manuals_issuers(verifier, issuer, example, claims, caller, spoilt):
    settings = YAML(typ="safe").load(blocks("identity.md", "yaml")[0])["auth"]["jwt"][example]
    checker = verifier(settings | {"jwks_url": issuer.settings["jwks_url"]})
    claims = claims | {"iss": settings["issuer"], "azp": "https://app.example.com"}
    assert await who(checker, token(EC, "ES256", "first", **claims)) == (caller[0], "ada", role_named(caller[1]))
    with pytest.raises(Unauthenticated):
        await checker.verify(token(EC, "ES256", "first", **claims | spoilt))


async def test_two_issuers_users_never_meet(verifier):
    checker = verifier(SHARED | {"tenant_claim": "org"}, SHARED | {"issuer": "two", "tenant": "acme"})
    names = [await who(checker, token(iss=iss, org=org)) for iss, org in (("one", "x"), ("one", "acme"), ("two", "x"))]
    assert [name[:2] for name in names] == [("x", "ada"), ("acme", "one|ada"), ("acme", "ada")]
    with pytest.raises(Unauthenticated, match="reserved"):
        await checker.verify(token(iss="two", sub="one|ada"))
    assert (await who(verifier(SHARED | {"user_prefix": "web:"}), token(sub="root")))[1] == "web:root"


async def test_editing_the_list_of_issuers_renames_nobody(start_mesh, stores):
    one, two = SHARED, SHARED | {"issuer": "two"}
    for listed in ([one, two], [two, one], [two]):
        mesh = await start_mesh("orchestrator", auth={"jwt": listed, "mesh_secret": "mesh"}, **stores)
        for name in (issuer["issuer"] for issuer in listed):
            caller = await Stubs(mesh.channel, token(iss=name)).admin.WhoAmI(WhoAmIRequest())
            assert caller.user == {"one": "ada", "two": "two|ada"}[name]
        await mesh.stop()


async def test_an_issuer_listed_twice_takes_either_secret(verifier):
    checker = verifier(SHARED, SHARED | {"secret": SECRET.upper()})
    assert await who(checker, token()) == await who(checker, token(SECRET.upper()))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"secret": None}, "jwks_url or secret"),
        ({"secret": "short"}, "32 bytes"),
        ({"jwks_url": "http://id.example.com/keys"}, "https"),
        ({"roles": {"a": "admin"}}, "role_claim"),
        ({"role_claim": "user_metadata.role"}, "users can edit"),
    ],
)
def test_an_unsafe_issuer_is_refused_at_the_start(changes, words):
    with pytest.raises(ValidationError, match=words):
        JwtIssuer(**SHARED | changes)


async def test_a_token_works_on_grpc_and_http_until_it_expires(start_mesh, provider):
    provider.by_turn(Turn("Hel", hold=asyncio.Event()))
    roles = {"role_claim": "https://example.com/role", "roles": {"boss": "admin", "ci": "author"}}
    mesh = await start_mesh(**provider.settings, auth={"jwt": [SHARED | roles]})
    of_both_roles = token(sub="bo", **{roles["role_claim"]: ["boss", "ci"]})
    ada, boss = (Stubs(mesh.channel, text) for text in (token(), of_both_roles))
    run = await create(ada)
    async with httpx2.AsyncClient(base_url=mesh.http, headers=dict(ada.metadata)) as http:
        assert (await http.post("/runyard.v1.OrchestratorService/GetRun", json={"id": run.id})).json()["user"] == "ada"
    assert (await get(boss, run)).id == run.id
    with refused("PERMISSION_DENIED"):
        await boss.admin.CreateApiKey(CreateApiKeyRequest(tenant="other", user="bo"))
    with refused("PERMISSION_DENIED", "RESERVED_USER"):
        await (await mesh.user("backend", "service")).acting_for("root").admin.WhoAmI(WhoAmIRequest())
    with refused("UNAUTHENTICATED", "expired"):
        async for _ in watch(Stubs(mesh.channel, token(exp=time.time() + 1)), run):
            pass
