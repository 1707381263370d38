"""The admin API."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sqlalchemy import Connection, or_, select

from runyard.kit.audit import audit
from runyard.kit.errors import InvalidArgument, NotFound, PermissionDenied, Unauthenticated
from runyard.kit.identity import ROOT, Caller
from runyard.kit.ids import key_hash, new_id
from runyard.kit.messages import seconds_of, timestamp
from runyard.kit.node import Node
from runyard.kit.sealing import rotate
from runyard.kit.settings.auth import JwtIssuer
from runyard.kit.sql import Record, upsert
from runyard.kit.sql.paging import fetch_page
from runyard.kit.tables import api_keys, audit_log
from runyard.orchestrator.admin import sign_in
from runyard.orchestrator.admin.erasure import RESUME_SECONDS, Eraser, EraseRuns
from runyard.v1 import admin_pb2 as pb
from runyard.v1.access_pb2 import ROLE_ADMIN, ROLE_MEMBER, Role

if TYPE_CHECKING:
    from runyard.orchestrator.admin.single_sign_on import SingleSignOn

YEAR_10000 = 253_402_300_800


def _api_key(row: Record) -> pb.ApiKey:
    return pb.ApiKey(
        id=row.id,
        tenant=row.tenant,
        user=row.user_id,
        role=row.role,
        name=row.name,
        create_time=timestamp(row.created_at),
        expire_time=timestamp(row.expires_at),
        revoke_time=timestamp(row.revoked_at),
    )


def _audit_event(row: Record) -> pb.AuditEvent:
    return pb.AuditEvent(
        id=row.id,
        time=timestamp(row.created_at),
        actor=row.actor,
        action=row.action,
        target=row.target,
        details_json=row.details_json,
    )


def _tenant(caller: Caller, named: str) -> str:
    if named and named != caller.tenant and not caller.root:
        raise PermissionDenied("WRONG_TENANT", "only the root key may name another tenant")
    return named or caller.tenant


def _audit_key(connection: Connection, caller: Caller, action: str, key: Record) -> None:
    """What the root key does in another tenant shows in both logs."""
    details = {"tenant": key.tenant, "user": key.user_id, "role": Role.Name(key.role), "name": key.name}
    for tenant in {caller.tenant, key.tenant}:
        audit(connection, replace(caller, tenant=tenant), action, key.id, **details)


def _sign_ons(issuers: Sequence[JwtIssuer]) -> dict[str, "SingleSignOn"]:
    if not (for_console := [each for each in issuers if each.client_id]):
        return {}
    from runyard.orchestrator.admin.single_sign_on import SingleSignOn

    return {each.issuer: SingleSignOn(each) for each in for_console}


def _no_sign_on() -> Unauthenticated:
    return Unauthenticated("NO_SIGN_ON", "no such issuer has a client_id under auth.jwt; use an API key")


class AdminServicer:
    def __init__(self, node: Node, erase_runs: EraseRuns) -> None:
        self._database, self._tokens = node.database, node.tokens
        self._keyring, self._lifecycle = node.keyring, node.lifecycle
        self._eraser = Eraser(node.database, node.peers, node.lifecycle, erase_runs)
        self._sign_ons = _sign_ons(node.settings.auth.jwt)
        if not node.one_off:
            node.lifecycle.every(RESUME_SECONDS, self._eraser.resume)

    async def WhoAmI(self, request: pb.WhoAmIRequest, caller: Caller) -> pb.WhoAmIResponse:
        return pb.WhoAmIResponse(tenant=caller.tenant, user=caller.user, role=caller.role)

    async def CreateApiKey(self, request: pb.CreateApiKeyRequest, caller: Caller) -> pb.CreateApiKeyResponse:
        if request.HasField("expire_time") and not time.time() < seconds_of(request.expire_time) < YEAR_10000:
            problem = "must be in the future, and before the year 10000"
            raise InvalidArgument("BAD_REQUEST", f"expire_time: {problem}", fields={"expire_time": problem})
        return await self._issue(new_id("key"), request, caller, "key.create")

    async def SignIn(self, request: pb.SignInRequest, caller: Caller) -> pb.CreateApiKeyResponse:
        expiry = timestamp(time.time() + sign_in.KEY_HOURS * 3600)
        wanted = pb.CreateApiKeyRequest(user=ROOT.user, role=ROLE_ADMIN, name="console sign-in", expire_time=expiry)
        return await self._issue(sign_in.key_id_in(request.code, self._tokens), wanted, ROOT, "key.sign_in")

    async def StartSignOn(self, request: pb.StartSignOnRequest, caller: Caller) -> pb.StartSignOnResponse:
        if not self._sign_ons:
            raise _no_sign_on()
        options = await asyncio.gather(*(each.start(request.redirect_uri) for each in self._sign_ons.values()))
        return pb.StartSignOnResponse(options=options)

    async def FinishSignOn(self, request: pb.FinishSignOnRequest, caller: Caller) -> pb.FinishSignOnResponse:
        if request.issuer not in self._sign_ons:
            raise _no_sign_on()
        return await self._sign_ons[request.issuer].finish(request)

    async def _issue(
        self, key_id: str, wanted: pb.CreateApiKeyRequest, caller: Caller, action: str
    ) -> pb.CreateApiKeyResponse:
        secret = f"ry_{secrets.token_urlsafe(32)}"
        insert = upsert(api_keys).values(
            id=key_id,
            hash=key_hash(secret),
            tenant=_tenant(caller, wanted.tenant),
            user_id=wanted.user,
            role=wanted.role or ROLE_MEMBER,
            name=wanted.name,
            created_at=time.time(),
            expires_at=seconds_of(wanted.expire_time) if wanted.HasField("expire_time") else None,
        )

        def issue(connection: Connection) -> Record:
            key = connection.execute(insert.on_conflict_do_nothing().returning(api_keys)).first()
            if key is None:  # Only a sign-in code can bring an id that is taken.
                raise sign_in.bad_code()
            _audit_key(connection, caller, action, key)
            return key

        return pb.CreateApiKeyResponse(secret=secret, key=_api_key(await self._database.transact(issue)))

    async def ListApiKeys(self, request: pb.ListApiKeysRequest, caller: Caller) -> pb.ListApiKeysResponse:
        query = select(api_keys).where(api_keys.c.tenant == _tenant(caller, request.tenant))
        rows, token = await fetch_page(self._database, query, [api_keys.c.id], request, descending=True)
        return pb.ListApiKeysResponse(keys=map(_api_key, rows), next_page_token=token)

    async def RevokeApiKey(self, request: pb.RevokeApiKeyRequest, caller: Caller) -> pb.ApiKey:
        def revoke(connection: Connection) -> Record:
            this = api_keys.c.id == request.id
            key = connection.execute(select(api_keys).where(this).with_for_update()).first()
            if key is None or not (caller.root or key.tenant == caller.tenant):
                raise NotFound("KEY_NOT_FOUND", "no API key has that id")
            if key.revoked_at:
                return key
            _audit_key(connection, caller, "key.revoke", key)
            return connection.execute(
                api_keys.update().where(this).values(revoked_at=time.time()).returning(api_keys)
            ).one()

        return _api_key(await self._database.transact(revoke))

    async def RotateDataKey(self, request: pb.RotateDataKeyRequest, caller: Caller) -> pb.RotateDataKeyResponse:
        if not caller.root:
            raise PermissionDenied("ROOT_KEY_NEEDED", "the data key serves every tenant, so this takes the root key")

        async def rotate_and_record() -> int:
            resealed = await rotate(self._keyring)
            await self._database.transact(lambda db: audit(db, caller, "data_key.rotate", "", resealed=resealed))
            return resealed

        return pb.RotateDataKeyResponse(resealed=await self._lifecycle.shielded(rotate_and_record()))

    async def ListAuditEvents(self, request: pb.ListAuditEventsRequest, caller: Caller) -> pb.ListAuditEventsResponse:
        event = audit_log.c
        query = select(audit_log).where(event.tenant == caller.tenant)
        if request.actor:
            query = query.where(event.actor == request.actor)
        if request.action:
            query = query.where(event.action.istartswith(request.action, autoescape=True))
        if request.query:
            searched = event["actor", "action", "target", "details_json"]
            query = query.where(or_(*(column.icontains(request.query, autoescape=True) for column in searched)))
        if request.HasField("since"):
            query = query.where(event.created_at >= seconds_of(request.since))
        if request.HasField("until"):
            query = query.where(event.created_at < seconds_of(request.until))
        rows, token = await fetch_page(self._database, query, [event.id], request, descending=True)
        return pb.ListAuditEventsResponse(events=map(_audit_event, rows), next_page_token=token)

    async def EraseUser(self, request: pb.EraseUserRequest, caller: Caller) -> pb.EraseUserResponse:
        return pb.EraseUserResponse(finished=await self._eraser.erase(caller, request.user))
