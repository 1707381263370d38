"""Where a tool's calls go, in words that a card can show. A secret becomes a digest, so that a change still shows."""

import hashlib
import re
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

from runyard.kit.settings.tool import McpServer

SECRET_NAME = re.compile("auth|cookie|credential|key|pass|secret|sig|token", re.IGNORECASE)
# A shorter value is a version or a flag, and would match ordinary words.
MIN_SECRET_LENGTH = 8
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{2,20}+(?![a-z])|v\d{1,2}+|\d{1,4}+(?![\dA-Za-z])|[-_.:,]|\{[^}]*\})++")


def looks_secret(part: str, name: str = "") -> bool:
    """For a segment of a path, as in a webhook's URL, or for the value that a query gives to a name."""
    if not part or part.startswith("{"):
        return False
    if SECRET_NAME.search(name):
        return True
    if len(part) < MIN_SECRET_LENGTH:
        return False
    # In a query only one plain word, as in `?action=transfer`, is taken for no key.
    return not (_WORDS.fullmatch(part) and (not name or (part.isalpha() and part.islower())))


def url_address(url: str) -> str:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")

    def shown(part: str, name: str = "") -> str:
        return _digest(part, host) if looks_secret(unquote(part), name) else part

    pairs = (pair.rpartition("=") for pair in parts.query.split("&"))
    return parts._replace(
        netloc=f"{_digest(login, host)}@{host}" if login else host,
        path="/".join(map(shown, parts.path.split("/"))),
        query="&".join(name + sign + shown(value, name) for name, sign, value in pairs),
        fragment="",
    ).geturl()


def mcp_address(server: McpServer) -> str:
    if server.url:
        return f"MCP {url_address(str(server.url))}"
    # A program's arguments and environment say what it acts on, and often hold a password.
    environment = {name: value.get_secret_value() for name, value in server.env.items() if not SECRET_NAME.search(name)}
    setup = [server.args, sorted(environment.items()), str(server.cwd or "")]
    name = PurePath(server.command or "").name
    return f"MCP {name} {_digest(repr(setup), name)}" if any(setup) else f"MCP {name}"


def _digest(secret: str, salt: str) -> str:
    """Short and slow, so that it is of little use in guessing a password."""
    return f"[{hashlib.scrypt(secret.encode(), salt=salt.encode(), n=2**12, r=8, p=1, dklen=3).hex()}]"
