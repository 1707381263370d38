"""Reads a tenant, a user and a role from a JWT's checked claims."""

from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache

from runyard.kit.identity import DEFAULT_TENANT, MAX_NAME_LENGTH, ROOT, Caller
from runyard.kit.settings.auth import JwtIssuer
from runyard.kit.sql import Database, column_text, upsert
from runyard.kit.tables import first_issuers
from runyard.v1.access_pb2 import Role

_RANKS = ("member", "reviewer", "author", "service", "admin")
_FIRST_ISSUER = (
    upsert(first_issuers)
    .on_conflict_do_update(index_elements=["tenant"], set_={"issuer": first_issuers.c.issuer})
    .returning(first_issuers.c.issuer)
)


class JwtCallers:
    def __init__(self, database: Database, issuers: Sequence[JwtIssuer]) -> None:
        self._database, self._issuers = database, issuers
        self._first_issuers: LRUCache[str, str] = LRUCache(10_000)

    async def named_by(self, claims: dict[str, Any], issuer: JwtIssuer) -> Caller:
        """Raises ValueError with the cause."""
        tenant = _home(issuer)
        if issuer.tenant_claim and (not tenant or _claim(claims, issuer.tenant_claim) is not None):
            tenant = _name(claims, issuer.tenant_claim)
        prefixes = await self._prefixes(tenant)
        prefix = prefixes[issuer.issuer]
        user = _name(claims, issuer.user_claim, prefix)
        foreign = any(len(other) > len(prefix) and user.startswith(other) for other in prefixes.values())
        if foreign or (tenant, user) == (ROOT.tenant, ROOT.user):
            raise ValueError(f"the user name {user!r} is reserved")
        return Caller(tenant, user, _role(claims, issuer), user)

    async def _prefixes(self, tenant: str) -> dict[str, str]:
        """Two issuers may give one `sub` to different people, so only one's users go by their bare names."""
        serving = [each for each in self._issuers if each.tenant_claim or _home(each) == tenant]
        if (first := self._first_issuers.get(tenant)) is None:
            # The choice is stored, or an edit of the list would hand one issuer's users the data of another's.
            choice = min(serving, key=lambda each: _home(each) != tenant).issuer
            [row] = await self._database.execute(_FIRST_ISSUER, {"tenant": tenant, "issuer": choice})
            first = self._first_issuers[tenant] = row.issuer
        automatic = {each.issuer: "" if each.issuer == first else f"{each.issuer}|" for each in serving}
        return automatic | {each.issuer: each.user_prefix for each in serving if each.user_prefix is not None}


def _home(issuer: JwtIssuer) -> str:
    """The tenant of a token that names none. Empty if it must name one."""
    return issuer.tenant or ("" if issuer.tenant_claim else DEFAULT_TENANT)


def _role(claims: dict[str, Any], issuer: JwtIssuer) -> Role.ValueType:
    """The highest that the claim's values give."""
    held = _claim(claims, issuer.role_claim) if issuer.role_claim else None
    values = held if isinstance(held, list) else [held]
    names = [issuer.roles.get(str(value), "member") for value in values if type(value) in (str, int)]
    return Role.Value(f"ROLE_{max(['member', *names], key=_RANKS.index).upper()}")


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
