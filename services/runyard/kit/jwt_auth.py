"""Checks a JWT against the keys of one of the operator's issuers."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jwt

from runyard.ext.text import parse_json
from runyard.kit.errors import Outage, Unauthenticated
from runyard.kit.identity import Caller
from runyard.kit.jwt_callers import JwtCallers
from runyard.kit.settings.auth import JwtIssuer
from runyard.kit.sql import Database

log = logging.getLogger(__name__)

SECRET_ALGORITHMS = ("HS256", "HS384", "HS512")
PUBLIC_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
# For `nbf` and `iat`, from an issuer whose clock runs ahead. Expiry is exact.
LEEWAY_SECONDS = 30
REFRESH_SECONDS = 300
# How long keys are trusted while the issuer cannot be reached.
STALE_SECONDS = 3600
# Anyone can send a token that names an unknown key, so fetches are rationed.
FETCHES, FETCH_WINDOW_SECONDS = 3, 10
FETCH_SECONDS = 5
MAX_JWKS_BYTES = 2**20
# PyJWT lets the built-in ones through, for claims such as an infinite `exp`.
_INVALID = (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError)


def _refusal(why: str) -> Unauthenticated:
    return Unauthenticated("BAD_TOKEN", f"the JWT is refused: {why}")


class _KeySet:
    """An issuer's public keys, fetched again when they are old or a token names a new one."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = -math.inf
        self._attempts = deque([-math.inf] * FETCHES, maxlen=FETCHES)
        self._fetching: asyncio.Task[None] | None = None

    async def find(self, key_id: str | None, algorithm: str) -> list[jwt.PyJWK]:
        def matching() -> list[dict[str, Any]]:
            return [key for key in self._keys if key_id in (None, key.get("kid"))]

        age = time.monotonic() - self._fetched_at
        needed = age > STALE_SECONDS or not matching()
        if (needed or age > REFRESH_SECONDS) and (fetching := self._refresh()) and needed:
            await asyncio.shield(fetching)
        if time.monotonic() - self._fetched_at > STALE_SECONDS:
            raise Outage("ISSUER_UNAVAILABLE", "the issuer's keys cannot be fetched; the server's log has the cause")
        usable = []
        for key in matching():
            with suppress(jwt.PyJWTError):  # A key of another type.
                if key.get("alg", algorithm) == algorithm:
                    usable.append(jwt.PyJWK(key, algorithm))
        return usable

    def _refresh(self) -> asyncio.Task[None] | None:
        if self._fetching is None and time.monotonic() - self._attempts[0] > FETCH_WINDOW_SECONDS:
            self._attempts.append(time.monotonic())
            self._fetching = asyncio.create_task(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            keys = await asyncio.wait_for(asyncio.to_thread(_download, self._url), 2 * FETCH_SECONDS)
            self._keys = [key for key in keys if key.get("use", "sig") == "sig"]
            self._fetched_at = time.monotonic()
        except Exception as error:
            log.warning("cannot fetch the keys at auth.jwt's jwks_url", extra={"url": self._url, "cause": repr(error)})
        finally:
            self._fetching = None


def _download(url: str) -> Any:
    import httpx2

    body = bytearray()
    with httpx2.stream("GET", url, timeout=FETCH_SECONDS) as response:
        for chunk in response.raise_for_status().iter_bytes():
            body += chunk
            if len(body) > MAX_JWKS_BYTES:
                raise ValueError(f"the key set is over {MAX_JWKS_BYTES} bytes")
    return parse_json(body.decode())["keys"]


class JwtVerifier:
    def __init__(self, database: Database, issuers: Sequence[JwtIssuer]) -> None:
        self._issuers = issuers
        self._callers = JwtCallers(database, issuers)
        self._key_sets = {each.jwks_url: _KeySet(each.jwks_url) for each in issuers if each.jwks_url}

    async def verify(self, token: str) -> tuple[Caller, float]:
        """The caller, and when the token expires."""
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except _INVALID:
            raise _refusal("it is malformed") from None
        failure: Exception = _refusal("its issuer is not in auth.jwt")
        # One issuer may be listed twice, for two audiences or while its secret is rotated.
        for issuer in self._issuers:
            if issuer.issuer == unverified["payload"].get("iss"):
                try:
                    claims = await self._checked_claims(token, unverified["header"], issuer)
                    return await self._callers.named_by(claims, issuer), float(claims["exp"])
                except _INVALID as error:
                    failure = _refusal(str(error))
        raise failure

    async def _checked_claims(self, token: str, header: dict[str, Any], issuer: JwtIssuer) -> dict[str, Any]:
        algorithm = header.get("alg")
        keys: Sequence[jwt.PyJWK | str]
        # The kind of key decides the algorithms, so a public key can never serve as a shared secret.
        if algorithm in SECRET_ALGORITHMS and issuer.secret:
            keys = [issuer.secret.get_secret_value()]
        elif algorithm in PUBLIC_ALGORITHMS and issuer.jwks_url:
            keys = await self._key_sets[issuer.jwks_url].find(header.get("kid"), algorithm)
        else:
            raise ValueError("its algorithm is not one that this issuer's keys allow")
        for key in keys:
            try:
                claims = jwt.decode(
                    token,
                    key,
                    [algorithm],
                    {"require": ["exp"]},
                    audience=issuer.audience or None,
                    leeway=LEEWAY_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
            if float(claims["exp"]) <= time.time():
                raise ValueError("Signature has expired")
            if issuer.authorized_parties and claims.get("azp") not in (None, *issuer.authorized_parties):
                raise ValueError("its azp is not in authorized_parties")
            # Supabase signs tokens for visitors, and Clerk for sessions with steps left to do.
            if claims.get("is_anonymous") or claims.get("sts") == "pending":
                raise ValueError("its user has not finished signing in")
            return claims
        raise ValueError("its signature matches none of the issuer's keys")
