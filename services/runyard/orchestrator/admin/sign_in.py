"""One-time codes that sign the console in."""

import time

import jwt

from runyard.kit.errors import Unauthenticated
from runyard.kit.ids import new_id
from runyard.kit.mesh_tokens import MeshTokens

CODE_MINUTES = 15
KEY_HOURS = 12


def sign_in_code(tokens: MeshTokens) -> str:
    """Safe in a URL. It names the one key that it can make, so it works once on any replica."""
    return jwt.encode({"jti": new_id("key"), "exp": int(time.time()) + CODE_MINUTES * 60}, tokens.key("sign-in"))


def bad_code() -> Unauthenticated:
    return Unauthenticated(
        "BAD_SIGN_IN_CODE", f"the sign-in link is wrong, used, or over {CODE_MINUTES} minutes old; use an API key"
    )


def key_id_in(code: str, tokens: MeshTokens) -> str:
    try:
        return str(jwt.decode(code[:500], tokens.key("sign-in"), ["HS256"], options={"require": ["exp", "jti"]})["jti"])
    except jwt.InvalidTokenError:
        raise bad_code() from None
