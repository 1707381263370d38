"""The console's sign-in through OpenID Connect.

It grants nothing: it fetches a token from the issuer, which is then checked like any other JWT. Doing so here keeps the
client's secret from the browser, and asks no CORS of the issuer. The browser holds the state between the two steps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import parse_qs

from mcp.client.oauth import OAuthError, OAuthUnavailableError, PendingAuthorization, Tokens

from runyard.kit.errors import RunyardError, Unauthenticated
from runyard.kit.oauth import Issuer, failure_of
from runyard.kit.settings.auth import JwtIssuer
from runyard.kit.settings.credentials import is_protected
from runyard.v1 import admin_pb2 as pb


class SingleSignOn:
    def __init__(self, config: JwtIssuer) -> None:
        self._config, self._issuer = config, Issuer(config.console_client)

    async def start(self, redirect_uri: str) -> pb.SignOnOption:
        option = pb.SignOnOption(issuer=self._config.issuer)
        try:
            with self._failures():
                pending = await self._pending(redirect_uri)
            option.url, option.state, option.code_verifier = pending.url, pending.state, pending.code_verifier
        except RunyardError as error:
            option.problem = error.message
        return option

    async def finish(self, request: pb.FinishSignOnRequest) -> pb.FinishSignOnResponse:
        with self._failures():
            tokens = await (self._renew(request.refresh_token) if request.refresh_token else self._redeem(request))
        audience = self._config.audience
        takes_id_token = self._config.client_id in ([audience] if isinstance(audience, str) else audience)
        token = tokens.extra.get("id_token") if takes_id_token else tokens.access_token
        if not isinstance(token, str):
            raise Unauthenticated("SIGN_ON_FAILED", f"{self._config.issuer} gave no ID token")
        return pb.FinishSignOnResponse(token=token, refresh_token=tokens.refresh_token or request.refresh_token)

    async def _pending(self, redirect_uri: str) -> PendingAuthorization:
        if not is_protected(redirect_uri, self._config.allow_http):
            raise ValueError("the console must be at an https:// address, unless allow_http is set")
        issuer = self._issuer
        context = replace(issuer.context, settings=replace(issuer.settings, redirect_uri=redirect_uri))
        assert issuer.settings.client
        found = await issuer.discover(context)
        return await issuer.start_authorization(context, found, issuer.settings.client, self._config.scopes)

    async def _redeem(self, request: pb.FinishSignOnRequest) -> Tokens:
        redirect_uri, _, query = request.callback_url.partition("?")
        browsers = {"state": parse_qs(query).get("state", [""])[0], "code_verifier": request.code_verifier}
        pending = (await self._pending(redirect_uri)).model_copy(update=browsers)
        return await self._issuer.finish_authorization(self._issuer.context, pending, request.callback_url)

    async def _renew(self, refresh_token: str) -> Tokens:
        issuer, form = self._issuer, {"grant_type": "refresh_token", "refresh_token": refresh_token}
        found = await issuer.discover(issuer.context)
        return await issuer.request_tokens(issuer.context, found, issuer.settings.client, (), **form)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        doing = f"Signing in with {self._config.issuer}"
        try:
            yield
        except OAuthUnavailableError as error:
            raise failure_of(error, doing) from None
        except (OAuthError, ValueError) as error:
            raise Unauthenticated("SIGN_ON_FAILED", f"{doing} failed: {error}") from None
