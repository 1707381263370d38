"""Turns a credential into a caller, and checks the caller against what an RPC declares."""

import hmac
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

from sqlalchemy import bindparam, select

from runyard.kit import mesh_tokens
from runyard.kit.errors import InvalidArgument, PermissionDenied, Unauthenticated
from runyard.kit.identity import MAX_NAME_LENGTH, ROOT, Caller
from runyard.kit.ids import key_hash
from runyard.kit.jwt_auth import JwtVerifier
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.settings.auth import JwtIssuer
from runyard.kit.sql import Database
from runyard.kit.tables import api_keys
from runyard.v1 import access_pb2 as pb

# With the check of open streams, this bounds how long a revoked key goes on working.
CACHE_SECONDS = 4
CACHE_SIZE = 10_000

_FIND_KEY = select(api_keys).where(api_keys.c.hash == bindparam("hash"), api_keys.c.revoked_at.is_(None))


class Authenticator:
    def __init__(
        self, database: Database, root_key: str, tokens: MeshTokens, issuers: Sequence[JwtIssuer] = ()
    ) -> None:
        self._database = database
        self._root_hash = key_hash(root_key)
        self._tokens = tokens
        self._jwts = JwtVerifier(database, issuers)
        self._known: dict[str, tuple[Caller, float]] = {}

    async def authenticate(self, authorization: str, acting_for: str = "") -> Caller:
        known = self._known.get(authorization)
        if known is None or known[1] < time.time():
            caller, expiry = await self._verify(authorization)
            if len(self._known) >= CACHE_SIZE:
                self._known.clear()
            # A mesh token cannot be revoked, so a second look would find nothing new.
            trusted_until = expiry if caller.mesh else min(expiry, time.time() + CACHE_SECONDS)
            known = self._known[authorization] = caller, trusted_until
        return _act_for(known[0], acting_for) if acting_for else known[0]

    async def _verify(self, authorization: str) -> tuple[Caller, float]:
        scheme, _, token = authorization.partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            raise Unauthenticated("NO_CREDENTIAL", "send `authorization: Bearer KEY`")
        if hmac.compare_digest(key_hash(token), self._root_hash):
            return ROOT, math.inf
        if token.startswith(mesh_tokens.PREFIX):
            return self._tokens.verify(token)
        if token.count(".") == 2:
            return await self._jwts.verify(token)
        key = await self._database.fetch_one(_FIND_KEY, {"hash": key_hash(token)})
        if key is None or (key.expires_at or math.inf) < time.time():
            raise Unauthenticated("BAD_CREDENTIAL", "the API key is unknown, expired or revoked")
        caller = Caller(key.tenant, key.user_id, key.role, key.user_id, key_id=key.id, key_name=key.name)
        return caller, key.expires_at or math.inf


def _act_for(caller: Caller, header: str) -> Caller:
    # gRPC metadata is ASCII, so other names travel percent-encoded.
    try:
        user = unquote(header, errors="strict")
    except UnicodeDecodeError:
        user = ""
    if not 0 < len(user) <= MAX_NAME_LENGTH or "\0" in user:
        raise InvalidArgument("BAD_USER", f"runyard-user must be UTF-8 text of at most {MAX_NAME_LENGTH} characters")
    if user != caller.user and (caller.mesh or caller.role not in (pb.ROLE_SERVICE, pb.ROLE_ADMIN)):
        raise PermissionDenied("WRONG_ROLE", "only a service or admin key may set runyard-user")
    if (caller.tenant, user) == (ROOT.tenant, ROOT.user) and user != caller.user and not caller.is_admin:
        raise PermissionDenied("RESERVED_USER", f"the user {ROOT.user!r} of this tenant belongs to the root key")
    return replace(caller, user=user)


def authorize(caller: Caller, access: pb.Access.ValueType) -> None:
    if access == pb.ACCESS_MEMBER:
        return
    if access == pb.ACCESS_SERVICE:
        allowed, who = caller.mesh or caller.role in (pb.ROLE_SERVICE, pb.ROLE_ADMIN), "takes a service or admin key"
    elif access == pb.ACCESS_AUTHOR:
        allowed, who = caller.writes_agents, "takes an author or an admin"
    elif access == pb.ACCESS_ADMIN:
        allowed, who = caller.is_admin, "takes an admin"
    else:
        allowed, who = access == pb.ACCESS_MESH and caller.mesh, "is only for Runyard's own services"
    if not allowed:
        raise PermissionDenied("WRONG_ROLE", f"this call {who}")
