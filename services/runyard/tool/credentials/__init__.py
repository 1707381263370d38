"""Turns the name of a credential into the headers that a tool sends."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from runyard.ext import ToolError
from runyard.kit.errors import StartupError
from runyard.kit.identity import Caller
from runyard.kit.sealing import Keyring
from runyard.kit.settings import Settings
from runyard.kit.settings.credentials import LOOPBACK
from runyard.tool.calls import Call, InNeed, Refusal
from runyard.tool.credentials.issued import Issued
from runyard.v1.message_pb2 import WAIT_KIND_SIGN_IN
from runyard.v1.tool_pb2 import Need

if TYPE_CHECKING:
    from runyard.tool.credentials.connections import Connections
    from runyard.tool.credentials.grants import Grants


def _public_url(settings: Settings) -> str:
    listen = settings.http.listen
    if not settings.http.public_url and listen.rpartition(":")[0].strip("[]") not in LOOPBACK:
        raise ValueError("set http.public_url, the address to which users come back from signing in")
    return settings.http.public_url or f"{'https' if settings.tls.cert_file else 'http'}://{listen}"


class Credentials:
    def __init__(self, settings: Settings, keyring: Keyring, issued: Issued) -> None:
        self.configured, self._keyring, self._issued = settings.credentials, keyring, issued
        self.connections: dict[str, Connections] = {}
        self._grants: dict[str, Grants] = {}
        self._settings = settings
        for name in self.configured:
            try:
                self._set_up(name, keyring)
            except ValueError as error:
                raise StartupError(f"credentials.{name}: {error}") from None

    def _set_up(self, name: str, keyring: Keyring) -> None:
        credential, mcp_server = self.configured[name], self._settings.mcp_server_of(name)
        if credential.kind == "oauth":
            from runyard.tool.credentials.connections import Connections

            self.connections[name] = Connections(name, credential, mcp_server, _public_url(self._settings), keyring)
        elif credential.kind == "client_credentials" or credential.exchange:
            from runyard.tool.credentials.grants import Grants

            self._grants[name] = Grants(name, credential.exchange or credential, mcp_server)

    def is_a_users(self, name: str) -> bool:
        return name in self.configured and self.configured[name].kind != "client_credentials"

    async def for_call(self, name: str, call: Call, refusals: Sequence[Refusal]) -> Mapping[str, str]:
        """Asked before each send, and again after each 401. Raises InNeed or ToolError if it has none to give."""
        connections = None if call.replay else self.connections.get(name)
        # Read first: a sign-in that ends from here on makes this link an old one, which is how its wait gets woken.
        signed_in_at = await connections.signed_in_at(call.caller) if connections else None
        given = call.tokens.get(name, "")
        refused = refusals[-1].granted if refusals else {}
        # The second refusal is of a token that was already refreshed.
        if len(refusals) < 2 and (token := await self._token(name, call.caller, given, refused, connections)):
            return self._headers(name, token)
        if not self.is_a_users(name):
            raise ToolError(f"The call did nothing: the server refuses the credential {name!r}, even when refreshed.")
        why = " Your last one has expired or was refused." if given or signed_in_at else ""
        need = Need(kind=WAIT_KIND_SIGN_IN, name=name, prompt=f"Give a token for {name}.{why}")
        need.schema_json = '{"type":"string"}'
        if connections:
            need.prompt, need.url = f"Sign in to {name}.{why}", connections.link(call.caller, signed_in_at)
        raise InNeed(need)

    async def for_listing(
        self, name: str, caller: Caller | None, given: str, refused: Mapping[str, str]
    ) -> Mapping[str, str]:
        """For asking a server what tools it has. A check in the background has no caller. Gives none if it has none."""
        token = await self._token(name, caller, given, refused, self.connections.get(name))
        return self._headers(name, token) if token else {}

    async def recall(self, caller: Caller) -> None:
        """Learns the tokens of the user's connections, which another process may have sent."""
        from runyard.tool.credentials.store import access_tokens

        for user in {caller, caller.reader}:
            for token in await access_tokens(self._keyring, user):
                self._issued.note(user, token)

    def to_hide(self, call: Call) -> list[str]:
        issued = self._issued.near(call.caller) if self.configured else ()
        return [*call.tokens.values(), *call.granted.values(), *issued]

    async def _token(
        self,
        name: str,
        caller: Caller | None,
        given: str,
        refused_headers: Mapping[str, str],
        connections: "Connections | None",
    ) -> str | None:
        """`given` came with the run. `refused_headers` have just met a 401."""
        refused = "".join(refused_headers.values()).rpartition(" ")[2]
        grants = self._grants.get(name)
        if grants and not self.is_a_users(name):
            caller, token = None, await grants.token("", refused)
        elif grants:
            token = await grants.token(given, refused) if given else None
        elif given and not refused:
            return given
        else:
            token = await connections.token(caller, refused) if connections and caller else None
        if token:
            self._issued.note(caller, token)
        return token

    def _headers(self, name: str, token: str) -> dict[str, str]:
        credential = self.configured[name]
        return {credential.header.lower(): f"{credential.scheme} {token}".lstrip()}
