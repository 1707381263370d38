"""Turns a libpq URL into asyncpg's arguments. asyncpg would send the parameters that it lacks to the server."""

import functools
import ssl
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlencode

from runyard.kit.errors import StartupError

CONNECT_SECONDS = 5
# These tune libpq itself, or tell other drivers of a pooler, and change nothing that a caller could see.
TUNING = frozenset(
    {
        *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
        *("client_encoding", "load_balance_hosts", "min_protocol_version", "max_protocol_version"),
        *("sslcompression", "sslsni", "sslcertmode", "sslkeylogfile", "gssdelegation", "pgbouncer", "supa"),
    }
)
# Checks on the server that asyncpg cannot make, each with the values that demand nothing.
UNSUPPORTED = {
    "gssencmode": ("disable", "prefer"),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}


@dataclass(frozen=True)
class Target:
    dsn: str
    timeout: float


@functools.cache
def parse_url(url: str) -> Target:
    scheme, _, rest = url.strip().partition("://")
    if scheme not in ("postgresql", "postgres"):
        raise StartupError("database_url must start with postgresql://; leave it out to use SQLite")
    # To libpq, a password may hold # and ?, a plus is no space, and a parameter overrides the part before it.
    login, at, _ = rest.partition("/")[0].rpartition("@")
    place, _, query = rest.removeprefix(login + at).partition("?")
    hosts, _, database = place.partition("/")
    user, _, password = login.partition(":")
    given = [("user", user), ("password", password), ("dbname", database)]
    given += [pair.partition("=")[::2] for pair in query.split("&")]
    options = {unquote(name): unquote(value) for name, value in given if value and name not in TUNING}

    try:
        timeout = float(options.pop("connect_timeout", 0))
    except ValueError:
        raise StartupError("database_url: connect_timeout must be a number of seconds") from None
    options.setdefault("application_name", options.pop("fallback_application_name", "runyard"))
    if options.pop("ssl", "") == "true" or options.pop("requiressl", "") == "1":
        options.setdefault("sslmode", "require")
    # asyncpg cannot bind a channel. Checking the server's certificate and name keeps out the same impostor.
    if options.pop("channel_binding", "") == "require":
        options["sslmode"] = "verify-full"
        options.setdefault("sslrootcert", "system")
    if options.get("sslrootcert") == "system":
        paths = ssl.get_default_verify_paths()
        options["sslrootcert"] = paths.cafile or paths.openssl_cafile
        options.setdefault("sslmode", "verify-full")
    for name, harmless in UNSUPPORTED.items():
        if options.pop(name, None) not in (None, *harmless):
            raise StartupError(f"database_url: the driver cannot enforce {name}; use sslmode=verify-full in its place")
    if address := options.pop("hostaddr", None):
        options["host"] = address
    # asyncpg reads a `host` or `port` parameter only where the URL has no host of its own.
    if hosts and options.keys() & {"host", "port"}:
        pairs = [_host_and_port(host) for host in hosts.split(",")]
        options.setdefault("host", ",".join(unquote(host) for host, _ in pairs))
        options.setdefault("port", ",".join(port for _, port in pairs))
        hosts = ""
    return Target(
        f"postgresql://{hosts}?{urlencode(options, quote_via=quote)}", timeout if timeout > 0 else CONNECT_SECONDS
    )


def _host_and_port(address: str) -> tuple[str, str]:
    host, colon, port = address.rpartition(":")
    return (host, port) if colon and port.isdecimal() else (address, "5432")
