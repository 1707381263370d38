"""Callers who bring a JWT from one of the operator's issuers."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jwt

from runyard.kit.errors import Outage, Unauthenticated
from runyard.kit.identity import DEFAULT_TENANT, ROOT, Caller
from runyard.kit.settings.auth import JwtIssuer
from runyard.kit.text import column_text, parse_json
from runyard.v1.access_pb2 import Role

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 256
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
    def __init__(self, issuers: Sequence[JwtIssuer]) -> None:
        self._issuers = issuers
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
                    return self._caller(claims, issuer), float(claims["exp"])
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

    def _caller(self, claims: dict[str, Any], issuer: JwtIssuer) -> Caller:
        tenant = _home(issuer)
        if issuer.tenant_claim and (not tenant or _claim(claims, issuer.tenant_claim) is not None):
            tenant = _name(claims, issuer.tenant_claim)
        prefixes = self._prefixes(tenant)
        prefix = prefixes[issuer.issuer]
        user = _name(claims, issuer.user_claim, prefix)
        foreign = any(len(other) > len(prefix) and user.startswith(other) for other in prefixes.values())
        if foreign or (tenant, user) == (ROOT.tenant, ROOT.user):
            raise ValueError(f"the user name {user!r} is reserved")
        return Caller(tenant, user, _role(claims, issuer), user)

    def _prefixes(self, tenant: str) -> dict[str, str]:
        """Two issuers may give one `sub` to different people, so only one's users go by their bare names."""
        serving = [each for each in self._issuers if each.tenant_claim or _home(each) == tenant]
        first = min(serving, key=lambda each: _home(each) != tenant)
        automatic = {each.issuer: "" if each.issuer == first.issuer else f"{each.issuer}|" for each in serving}
        return automatic | {each.issuer: each.user_prefix for each in serving if each.user_prefix is not None}


def _home(issuer: JwtIssuer) -> str:
    """The tenant of a token that names none. Empty if it must name one."""
    return issuer.tenant or ("" if issuer.tenant_claim else DEFAULT_TENANT)


def _role(claims: dict[str, Any], issuer: JwtIssuer) -> Role.ValueType:
    """The highest that the claim's values give."""
    held = _claim(claims, issuer.role_claim) if issuer.role_claim else None
    values = held if isinstance(held, list) else [held]
    names = [issuer.roles.get(str(value), "member") for value in values if type(value) in (str, int)]
    return max(Role.Value(f"ROLE_{name.upper()}") for name in ["member", *names])


def _claim(claims: Any, path: str) -> Any:
    """A claim's own name may hold dots, as a URL does."""
    if not isinstance(claims, dict):
        return None
    if path in claims or "." not in path:
        return claims.get(path)
    outer, _, inner = path.partition(".")
    return _claim(claims.get(outer), inner)


def _name(claims: dict[str, Any], path: str, prefix: str = "") -> str:
    value = _claim(claims, path)
    name = f"{prefix}{value}"
    if type(value) not in (str, int) or value == "" or len(name) > MAX_NAME_LENGTH or name != column_text(name):
        raise ValueError(f"its {path} claim is missing, or is not a name of at most {MAX_NAME_LENGTH} characters")
    return name
