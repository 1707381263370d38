"""Settings for credentials and the HTTP listener."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, SecretStr, model_validator

from runyard.kit.settings.base import Section
from runyard.kit.settings.core import MIB, Address
from runyard.kit.settings.credentials import OAuthClient, Scopes, is_protected

MIN_JWT_SECRET_BYTES = 32


def _origin(text: str) -> str:
    url = urlsplit(text)
    if text != "*" and (url.scheme not in ("http", "https") or not url.netloc or url.path.strip("/")):
        raise ValueError(f"{text!r} is not an origin such as https://app.example.com")
    return text.rstrip("/").lower()


Name = Annotated[str, Field(min_length=1, max_length=256)]
PublicUrl = Annotated[str, Field(pattern=r"^https?://[^\s?#]+$"), AfterValidator(lambda url: url.rstrip("/"))]


class JwtIssuer(Section):
    issuer: Name
    """The `iss` claim, exactly."""
    audience: Name | list[Name] = []
    """What the `aud` claim must include. Without it, a token that has an `aud` is refused."""
    authorized_parties: list[Name] = []
    """What the `azp` claim must be, where a token has one. By default, anything."""
    jwks_url: str | None = None
    """Where the issuer publishes its public keys."""
    secret: SecretStr | None = None
    """A shared secret of at least 32 bytes, for HS256, HS384 and HS512."""
    allow_http: bool = False
    """Fetch `jwks_url` without TLS from beyond loopback. Meant for a service mesh that encrypts for you."""
    tenant: Name | None = None
    """The tenant of this issuer's callers, or of those with no `tenant_claim`. With neither setting, `default`."""
    tenant_claim: Name | None = None
    """The claim that names the tenant. Dots reach into objects, as in `app_metadata.org`."""
    user_claim: Name = "sub"
    """The claim that names the user."""
    user_prefix: str | None = Field(default=None, max_length=64)
    """Put before each user's name. By default nothing for a tenant's first issuer, and `ISSUER|` for the others."""
    role_claim: Name | None = None
    """The claim, text or a list, that `roles` looks at."""
    roles: dict[str, Literal["member", "reviewer", "author", "service", "admin"]] = {}
    """The role for each value of `role_claim`. Any other caller is a member."""
    client_id: str = ""
    """Lets people sign in to the console here. Register `http.public_url` + `/oauth/callback` as its redirect."""
    client_secret: SecretStr | None = None
    """That client's secret, if it has one."""
    scopes: Scopes = ["openid", "profile", "email"]
    """What the console asks for."""

    @property
    def console_client(self) -> OAuthClient:
        return OAuthClient(
            issuer=self.issuer, client_id=self.client_id, client_secret=self.client_secret, allow_http=self.allow_http
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.jwks_url or self.secret):
            raise ValueError("set jwks_url or secret")
        if self.secret and len(self.secret.get_secret_value().encode()) < MIN_JWT_SECRET_BYTES:
            raise ValueError(f"secret must be at least {MIN_JWT_SECRET_BYTES} bytes, or tokens could be forged")
        if self.jwks_url and not is_protected(self.jwks_url, self.allow_http):
            raise ValueError("jwks_url must be an https:// address, unless allow_http is set")
        if self.client_id and not is_protected(self.issuer, self.allow_http):
            raise ValueError("with client_id, issuer must be an https:// address, unless allow_http is set")
        if self.client_id and not self.audience:
            raise ValueError("with client_id, set audience: to the same, for ID tokens, or to your access tokens' own")
        if self.roles and not self.role_claim:
            raise ValueError("roles needs role_claim")
        for claim in (self.tenant_claim, self.user_claim, self.role_claim):
            if claim and claim.partition(".")[0] in ("user_metadata", "unsafe_metadata"):
                raise ValueError(f"users can edit {claim} themselves; use a claim that only the issuer writes")
        return self


class Auth(Section):
    admin_key: SecretStr | None = None
    """The root key. By default one is made in `data_dir`."""
    mesh_secret: SecretStr | None = None
    """Signs calls between services, so all must share it. By default one is made in `data_dir`."""
    accepted_mesh_secrets: list[SecretStr] = []
    """Also accepted from other services, while the secret is being rotated."""
    jwt: list[JwtIssuer] = []
    """Issuers whose tokens are accepted in place of an API key."""


class Http(Section):
    listen: Address = "127.0.0.1:8080"
    """Where this process serves `/metrics`, and the gateway if it runs here."""
    public_url: PublicUrl | None = None
    """Where people reach the gateway, for links to it. By default, the address that each request came to, or for
    a sign-in link, `listen`."""
    cors_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    """Web origins whose pages may call the gateway. `*` means any. By default, none."""
    max_body_bytes: PositiveInt = 8 * MIB
    """A request's body."""
    max_upload_bytes: PositiveInt = 64 * MIB
    """The body of a request that carries attachments or a document."""
    keepalive_seconds: PositiveFloat = 15
    """A quiet stream is sent a keepalive this often."""


class AuthSettings(Section):
    auth: Auth = Auth()
    http: Http = Http()
