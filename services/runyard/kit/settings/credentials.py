"""Settings for the credentials that tools send."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from runyard.ext.text import suggest
from runyard.kit.settings.base import Section
from runyard.kit.settings.tool import ToolSettings

LOOPBACK = ("localhost", "127.0.0.1", "::1")
Scopes = Annotated[list[str], BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)]


def is_protected(address: str, allow_http: bool) -> bool:
    """Whether a secret may be sent there."""
    url = urlsplit(address)
    plain = url.scheme == "http" and (allow_http or url.hostname in LOOPBACK)
    return bool(url.hostname) and (url.scheme == "https" or plain)


class OAuthClient(Section):
    issuer: str = ""
    """The authorization server, whose endpoints are then discovered."""
    token_url: str = ""
    """Its token endpoint, in place of discovery."""
    authorization_url: str = ""
    """Where users sign in, beside `token_url`."""
    revocation_url: str = ""
    """Where tokens are revoked, beside `token_url`."""
    client_id: str = ""
    """Runyard's id there. For `oauth`, without one, Runyard registers itself."""
    client_secret: SecretStr | None = None
    """Its secret."""
    scopes: Scopes | None = None
    """What to ask for. By default, what an MCP server suggests, or the issuer's own default."""
    resource: str | None = None
    """The resource indicator of RFC 8707. By default, the address of the MCP server that names the credential."""
    audience: str = ""
    """Sent as `audience`."""
    allow_http: bool = False
    """Use addresses without TLS beyond loopback. Meant for a service mesh that encrypts for you."""

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        for key in ("issuer", "token_url", "authorization_url", "revocation_url"):
            if (address := getattr(self, key)) and not is_protected(address, self.allow_http):
                raise ValueError(f"{key} must be an https:// address, unless allow_http is set")
        if (self.authorization_url or self.revocation_url) and not self.token_url:
            raise ValueError("authorization_url and revocation_url go with `token_url`")
        if self.client_id and not (self.issuer or self.token_url):
            raise ValueError("set `issuer` or `token_url`, so that the client's secret goes nowhere else")
        if not self.client_id and (self.client_secret or self.token_url):
            raise ValueError("set `client_id`")
        return self


class TokenExchange(OAuthClient):
    client_id: str = Field(min_length=1)
    """Runyard's id there."""
    subject_token_type: str = "urn:ietf:params:oauth:token-type:access_token"
    """What kind of token callers bring."""


class Credential(OAuthClient):
    kind: Literal["caller", "oauth", "client_credentials"]
    """A token that comes with each run, one that each user signs in for, or one that is the operator's."""
    header: str = Field(default="Authorization", pattern=r"^[A-Za-z0-9_.-]+$")
    """The header that carries the token."""
    scheme: str = Field(default="Bearer", pattern=r"^[!-~]*$")
    """The word before the token. It may be empty."""
    exchange: TokenExchange | None = None
    """For `caller`: trade the token by RFC 8693, and send only the one that comes back."""
    redirect_uri: str = ""
    """For `oauth`: a page of your own that calls `FinishSignIn`. By default, the console."""
    authorization_params: dict[str, str] = {}
    """For `oauth`: added to the issuer's sign-in address, such as `access_type: offline`."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        for_users = {"redirect_uri", "authorization_params", "authorization_url", "revocation_url"}
        unused = {
            "caller": for_users | OAuthClient.model_fields.keys(),
            "oauth": {"exchange"},
            "client_credentials": for_users | {"exchange"},
        }[self.kind]
        if stray := unused & self.model_fields_set:
            raise ValueError(f"a credential of kind {self.kind} takes no `{min(stray)}`")
        if self.kind == "client_credentials" and not self.client_id:
            raise ValueError("set `client_id`")
        if self.kind == "oauth" and self.token_url and not self.authorization_url:
            raise ValueError("set `authorization_url` beside `token_url`, or `issuer` in place of both")
        return self


class CredentialSettings(ToolSettings):
    credentials: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,63}$")], Credential] = {}

    def mcp_server_of(self, credential: str) -> str:
        """The address of the MCP server that names a credential, if nothing else does."""
        servers = [each for each in self.tools.mcp if each.credential == credential]
        naming, addresses = sum(each.credential == credential for each in self.tools.remote), {s.url for s in servers}
        return str(servers[0].url) if len(addresses) == 1 and naming == len(servers) else ""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for tool in self.tools.remote:
            if (name := tool.credential) and name not in self.credentials:
                raise ValueError(f"tool {tool.name!r}: no credential {name!r}{suggest(name, self.credentials)}")
        for name, each in self.credentials.items():
            if each.kind == "oauth" and not (each.issuer or each.token_url or self.mcp_server_of(name)):
                raise ValueError(f"credentials.{name}: set `issuer`, unless one MCP server alone names it")
        return self
