"""ToolService's RPCs for credentials."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import Connection, select

from runyard.ext.text import suggest
from runyard.kit.audit import audit
from runyard.kit.errors import InvalidArgument, NotFound, PermissionDenied, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.sql import Database
from runyard.tool.credentials import Credentials
from runyard.tool.registry import Registry
from runyard.tool.tables import oauth_values
from runyard.v1 import tool_pb2 as pb

_row = oauth_values.c


class CredentialRpcs:
    def __init__(self, database: Database, registry: Registry, credentials: Credentials) -> None:
        self._database, self._registry, self._credentials = database, registry, credentials

    async def ListConnections(self, request: pb.ListConnectionsRequest, caller: Caller) -> pb.ListConnectionsResponse:
        user = replace(caller, user=caller.subject(request.user))
        return pb.ListConnectionsResponse(
            connections=[await self._credentials.connections[name].describe(user) for name in self._offered(user)]
        )

    async def StartSignIn(self, request: pb.StartSignInRequest, caller: Caller) -> pb.StartSignInResponse:
        if (name := request.credential) not in self._offered(caller):
            raise self._unknown(name, caller)
        connections = self._credentials.connections[name]
        if request.link_for not in ("", connections.addressee(caller)):
            raise PermissionDenied("ANOTHER_USERS_LINK", "this sign-in link was made for another user")
        return pb.StartSignInResponse(url=await connections.start(caller))

    async def RedeemSignIn(self, request: pb.FinishSignInRequest, caller: Caller) -> pb.Connection:
        for name in self._offered(caller):
            if await self._credentials.connections[name].finish(caller, request.callback_url):
                return await self._credentials.connections[name].describe(caller)
        raise NotFound("SIGN_IN_NOT_FOUND", "this sign-in was started by another user or has expired; start it again")

    async def RevokeConnection(
        self, request: pb.RevokeConnectionRequest, caller: Caller
    ) -> pb.RevokeConnectionResponse:
        name, user = request.credential, replace(caller, user=caller.subject(request.user))
        if name not in {*self._offered(user), *await self._held_by(user)}:
            raise self._unknown(name, user)
        return pb.RevokeConnectionResponse(revoked_at_issuer=await self._revoke(name, user))

    async def CheckTokens(self, request: pb.CheckTokensRequest, caller: Caller) -> pb.CheckTokensResponse:
        for name in request.tokens:
            if not self._credentials.is_a_users(name):
                takers = filter(self._credentials.is_a_users, self._registry.credentials(caller.tenant))
                # The name is left out, in case it is a token in the wrong place.
                problem = f"a name in credentials is not one that takes a caller's token{suggest(name, takers)}"
                raise InvalidArgument("UNKNOWN_CREDENTIAL", problem, fields={"credentials": problem})
        await self._registry.learn_with(request.tokens, caller)
        return pb.CheckTokensResponse()

    async def erase_connections(self, user: Caller) -> None:
        await asyncio.gather(*(self._revoke(name, user) for name in await self._held_by(user)))

    def _offered(self, caller: Caller) -> list[str]:
        named = self._registry.credentials(caller.tenant)
        return [name for name in self._credentials.connections if name in named]

    def _unknown(self, name: str, caller: Caller) -> NotFound:
        hint = suggest(name, self._offered(caller)) or "; it must be of the kind oauth, and a tool must name it"
        return NotFound("CREDENTIAL_NOT_FOUND", f"no credential {name!r} to sign in to{hint}")

    async def _held_by(self, user: Caller) -> list[str]:
        """With those that are no longer configured."""
        names = select(_row.credential).where(_row.tenant == user.tenant, _row.user_id == user.user).distinct()
        return [row.credential for row in await self._database.fetch(names)]

    async def _revoke(self, name: str, user: Caller) -> bool:
        at_issuer = False
        if connections := self._credentials.connections.get(name):
            with suppress(RunyardError):  # Tokens that cannot be read must still go.
                at_issuer = await connections.revoke(user)

        def forget(connection: Connection) -> None:
            theirs = _row.tenant == user.tenant, _row.user_id == user.user, _row.credential == name
            connection.execute(oauth_values.delete().where(*theirs))
            audit(connection, user, "connection.revoke", name, at_issuer=at_issuer)

        await self._database.transact(forget)
        return at_issuer


async def forget_expired(database: Database) -> None:
    """Sign-ins that were started long enough ago, and what went with them."""
    await database.execute(oauth_values.delete().where(_row.expires_at <= time.time()))
