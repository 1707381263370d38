"""Tokens that take no person: the operator's own, and those that a caller's token is exchanged for.

Another can be had at any time, so they are kept in memory alone.
"""

import asyncio
import math
from weakref import WeakValueDictionary

from cachetools import TTLCache
from mcp.client.oauth import OAuthError, Tokens

from runyard.kit.ids import key_hash
from runyard.kit.oauth import Issuer, failure_of
from runyard.kit.settings.credentials import OAuthClient, TokenExchange

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
EXCHANGED_SECONDS = 300
# RFC 8693 has `invalid_request` for a token that is no good, and servers use the others too.
BAD_SUBJECT = ("invalid_request", "invalid_grant", "invalid_token")


class Grants:
    def __init__(self, name: str, config: OAuthClient, mcp_server: str) -> None:
        self._name, self._config, self._issuer = name, config, Issuer(config, mcp_server)
        seconds = EXCHANGED_SECONDS if isinstance(config, TokenExchange) else math.inf
        self._held: TTLCache[str, Tokens] = TTLCache(10_000, seconds)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def token(self, subject: str, refused: str) -> str | None:
        """None if the issuer will not take `subject`, the caller's token. Calls that come together share a request."""
        key = key_hash(subject)
        async with self._turns.setdefault(key, asyncio.Lock()):
            held = self._held.get(key)
            if held is None or held.expires_soon or held.access_token == refused:
                try:
                    held = self._held[key] = await self._request(subject)
                except OAuthError as error:
                    if subject and error.error_code in BAD_SUBJECT:
                        return None
                    raise failure_of(error, f"Getting a token for {self._name}") from None
            return held.access_token

    async def _request(self, subject: str) -> Tokens:
        config, issuer = self._config, self._issuer
        form = {"grant_type": "client_credentials", "audience": config.audience or None}
        if isinstance(config, TokenExchange):
            form |= {"grant_type": EXCHANGE, "subject_token": subject, "subject_token_type": config.subject_token_type}
        found = await issuer.discover(issuer.context)
        return await issuer.request_tokens(issuer.context, found, issuer.settings.client, config.scopes or (), **form)
