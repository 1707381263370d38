"""Users' connections to one `oauth` credential: signing in, using, refreshing and revoking."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlencode

from mcp.client.oauth import AuthorizationFailedError, AuthorizationRequiredError, OAuthApp, OAuthError, UserAuth

from runyard.kit.errors import FailedPrecondition
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.messages import timestamp
from runyard.kit.oauth import CLIENT_NAME, Issuer, failure_of
from runyard.kit.sealing import Keyring
from runyard.kit.settings.credentials import Credential
from runyard.tool.credentials.store import SealedStore
from runyard.v1 import tool_pb2 as pb

# The client ties a sign-in to a user and a session. Any session of its user may finish it.
SESSION = "any"
STATES = {
    "authorized": pb.CONNECTION_STATE_CONNECTED,
    "expired": pb.CONNECTION_STATE_EXPIRED,
    "not_authorized": pb.CONNECTION_STATE_NOT_CONNECTED,
}


class Connections:
    def __init__(self, name: str, config: Credential, mcp_server: str, public_url: str, keyring: Keyring) -> None:
        self._name, self._keyring, self._public_url = name, keyring, public_url
        # Each issuer has a landing of its own, so that one cannot pass another's code off as its own (RFC 9700).
        landing = name if config.issuer or config.token_url else "{issuer_hash}"
        redirect_uri = config.redirect_uri or f"{public_url}/oauth/{landing}/callback"
        self._issuer = Issuer(config, mcp_server, redirect_uri, config.authorization_params)

    async def token(self, caller: Caller, refused: str) -> str | None:
        """Refreshed if it has expired or is the one that was `refused`. None if the user must sign in."""
        with self._failures("Refreshing the token for"):
            try:
                return await self._auth(caller).get_access_token(rejected_token=refused or None)
            except AuthorizationRequiredError:
                return None

    async def signed_in_at(self, caller: Caller) -> float | None:
        return await SealedStore(self._keyring, caller, self._name).signed_in_at()

    async def describe(self, caller: Caller) -> pb.Connection:
        signed_in_at = await self.signed_in_at(caller)
        with self._failures("Reading the connection to"):
            status = await self._auth(caller).status()
        return pb.Connection(
            credential=self._name,
            state=STATES[status.state],
            scopes=status.scopes,
            connect_time=timestamp(signed_in_at),
            url=self.link(caller, signed_in_at),
        )

    def link(self, caller: Caller, signed_in_at: float | None) -> str:
        """It holds no secret and never expires: opening it starts a sign-in, for its user alone.

        It changes with each sign-in, so a wait that shows an older one has been met.
        """
        query = {"for": self.addressee(caller), "after": round((signed_in_at or 0) * 1000)}
        return f"{self._public_url}/oauth/{self._name}/sign-in?{urlencode(query)}"

    def addressee(self, caller: Caller) -> str:
        return derived_id("user", self._name, caller.tenant, caller.user)

    async def start(self, caller: Caller) -> str:
        with self._failures("Starting the sign-in to"):
            return (await self._auth(caller).start_authorization(session_id=SESSION)).url

    async def finish(self, caller: Caller, callback_url: str) -> bool:
        """False if this user started no such sign-in here. Nothing is then sent to the issuer."""
        app = self._app(caller, signing_in=True)
        with self._failures("The sign-in to"):
            try:
                await app.finish_authorization(callback_url, user_id=self.addressee(caller), session_id=SESSION)
            except AuthorizationFailedError as error:
                if error.reason == "access_denied":
                    raise FailedPrecondition("SIGN_IN_DECLINED", f"the sign-in to {self._name} was declined") from None
                if error.data is not None:
                    raise
                return False
        return True

    async def revoke(self, caller: Caller) -> bool:
        """Forgets the tokens. Says whether the issuer has revoked them too."""
        with self._failures("Revoking the connection to"):
            return await self._auth(caller).delete_tokens()

    def _app(self, caller: Caller, *, signing_in: bool = False) -> OAuthApp:
        """One that can reach only this user's rows."""
        issuer, store = self._issuer, SealedStore(self._keyring, caller, self._name, signing_in=signing_in)
        return OAuthApp(CLIENT_NAME, store=store, steps=issuer, server_settings={issuer.server_url: issuer.settings})

    def _auth(self, caller: Caller) -> UserAuth:
        return self._app(caller).auth(self._issuer.server_url, user_id=self.addressee(caller))

    @contextmanager
    def _failures(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OAuthError as error:
            raise failure_of(error, f"{doing} {self._name}") from None
