"""Runyard as a client of one authorization server.

The MCP SDK's OAuth client does the protocol. It expects to find the authorization server through an MCP server, so
this adds the one step that any other API needs. Import it only where OAuth is configured, since the SDK is heavy.
"""

import time
from collections.abc import Mapping
from contextlib import suppress

import httpx2
from mcp.client.oauth import (
    AuthorizationServerMetadata,
    Discovery,
    OAuthError,
    OAuthSteps,
    OAuthUnavailableError,
    RegisteredClient,
    ServerSettings,
    StepContext,
)
from pydantic import ValidationError

from runyard.kit.errors import FailedPrecondition, Outage, RunyardError
from runyard.kit.settings.credentials import OAuthClient, is_protected

CLIENT_NAME = "Runyard"
REQUEST_SECONDS = 15
REDISCOVER_SECONDS = 3600


class Issuer(OAuthSteps):
    def __init__(
        self,
        config: OAuthClient,
        mcp_server: str = "",
        redirect_uri: str | None = None,
        authorization_params: Mapping[str, str] | None = None,
    ) -> None:
        """Raises ValueError if the settings are at fault."""
        self._config, self._through_mcp = config, bool(mcp_server) and not config.token_url
        self._name = config.issuer or config.token_url
        self._found: tuple[float, AuthorizationServerMetadata] | None = None
        self._resource = mcp_server if config.resource is None else config.resource
        secret = config.client_secret.get_secret_value().strip() if config.client_secret else None
        client = RegisteredClient(issuer=self._name, client_id=config.client_id, client_secret=secret)
        no_resource: dict[str, str | None] = {} if self._resource else {"resource": None}
        asked = {"audience": config.audience or None, **(authorization_params or {}), **no_resource}
        self.settings = ServerSettings(
            client=client if config.client_id else None,
            issuer=self._name or None,
            resource=config.resource or None,
            scopes=config.scopes,
            redirect_uri=redirect_uri,
            allow_fixed_redirect_uri=bool(self._name),
            authorization_params=asked,
            token_params=no_resource,
            token_timeout=REQUEST_SECONDS,
            # Many issuers support PKCE without saying so. One that an MCP server chose must say so.
            assume_pkce_support=bool(self._name),
            allow_insecure_http=config.allow_http,
        )
        self.server_url = mcp_server if self._through_mcp else self._name
        self.context = StepContext(server_url=self.server_url, settings=self.settings, client_name=CLIENT_NAME)

    async def discover(self, ctx: StepContext, /) -> Discovery:
        if self._through_mcp:
            return await super().discover(ctx)
        if not self._found or time.monotonic() > self._found[0] + REDISCOVER_SECONDS:
            self._found = time.monotonic(), await self._metadata()
        return Discovery(authorization_server=self._found[1], resource=self._resource)

    async def _metadata(self) -> AuthorizationServerMetadata:
        config = self._config
        if config.token_url:
            return AuthorizationServerMetadata(
                issuer=self._name,
                token_endpoint=config.token_url,
                authorization_endpoint=config.authorization_url or None,
                revocation_endpoint=config.revocation_url or None,
            )
        server = await _published(config.issuer)
        if server.issuer.rstrip("/") != config.issuer.rstrip("/"):
            raise OAuthError(f"{config.issuer} calls itself {server.issuer!r:.200}")
        endpoints = filter(None, (server.token_endpoint, server.authorization_endpoint, server.revocation_endpoint))
        if not all(is_protected(each, config.allow_http) for each in endpoints):
            raise OAuthError(f"{config.issuer} names an endpoint without TLS")
        return server


async def _published(issuer: str) -> AuthorizationServerMetadata:
    """By OpenID Connect Discovery, or else by RFC 8414."""
    url = httpx2.URL(issuer)
    path = url.path.rstrip("/")
    async with httpx2.AsyncClient(timeout=REQUEST_SECONDS) as http:
        for place in (f"{path}/.well-known/openid-configuration", f"/.well-known/oauth-authorization-server{path}"):
            try:
                reply = await http.get(url.copy_with(path=place))
            except httpx2.HTTPError as error:
                raise OAuthUnavailableError(f"{issuer} cannot be reached ({type(error).__name__})") from None
            if reply.is_server_error:
                raise OAuthUnavailableError(f"{issuer} answers with HTTP {reply.status_code}")
            with suppress(ValidationError):
                return AuthorizationServerMetadata.model_validate_json(reply.content)
    raise OAuthError(f"{issuer} publishes no OAuth metadata")


def failure_of(error: OAuthError, doing: str) -> RunyardError:
    """The SDK's messages hold no token, and of what a server said, only the error's code."""
    if isinstance(error, OAuthUnavailableError):
        return Outage("ISSUER_UNAVAILABLE", f"{doing} failed: {error}")
    return FailedPrecondition("OAUTH_FAILED", f"{doing} failed: {error}")
