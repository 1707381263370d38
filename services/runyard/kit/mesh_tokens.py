"""Short-lived tokens that carry a caller from one service to the next."""

import hashlib
import time
from collections.abc import Sequence
from functools import lru_cache

import jwt

from runyard.kit.errors import Unauthenticated
from runyard.kit.identity import Caller, Viewpoint

PREFIX = "mesh."
# A token serves for one period and stays good for three more, which covers clocks that disagree.
PERIOD_SECONDS = 30


def derive_key(purpose: str, secret: str) -> bytes:
    return hashlib.sha256(f"runyard {purpose}\0{secret}".encode()).digest()


class MeshTokens:
    def __init__(self, secret: str, also_accepted: Sequence[str]) -> None:
        self._secret = secret
        # Release 0.1.0 used another purpose. One of its processes refuses these tokens, and callers try another.
        self._keys = [derive_key("mesh 2", each) for each in (secret, *also_accepted)]
        self._signed = lru_cache(maxsize=4096)(self._sign)

    def key(self, purpose: str) -> bytes:
        """A key that all services share, distinct for each purpose."""
        return derive_key(purpose, self._secret)

    def sign(self, caller: Caller) -> str:
        return self._signed(caller, int(time.time() // PERIOD_SECONDS))

    def _sign(self, caller: Caller, period: int) -> str:
        claims = {
            "caller": [caller.tenant, caller.user, caller.role, caller.actor],
            "apart": caller.apart,
            "exp": (period + 4) * PERIOD_SECONDS,
        }
        return PREFIX + jwt.encode(claims, self._keys[0])

    def verify(self, token: str) -> tuple[Caller, float]:
        """The caller, and when the token expires."""
        for key in self._keys:
            try:
                claims = jwt.decode(token.removeprefix(PREFIX), key, ["HS256"], options={"require": ["exp"]})
            except jwt.InvalidTokenError:
                continue
            tenant, user, role, actor = claims["caller"]
            apart = Viewpoint(*claims["apart"]) if claims.get("apart") else None
            return Caller(tenant, user, role, actor, mesh=True, apart=apart), claims["exp"]
        raise Unauthenticated("BAD_MESH_TOKEN", "the mesh token is not valid; all services must share auth.mesh_secret")
