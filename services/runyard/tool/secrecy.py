"""Keeps secrets out of results: a server may echo a key, or quote one that it refuses."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from runyard.ext.text import clean
from runyard.kit.settings.tool import Tools
from runyard.tool.addresses import MIN_SECRET_LENGTH, SECRET_NAME, looks_secret

_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")


def _named_values(tools: Tools) -> Iterator[tuple[str, str]]:
    for server in tools.remote:
        for name, value in server.headers.items():
            yield from _of_header(name, value.get_secret_value())
    apis = (url for api in tools.openapi for url in (api.base_url, api.spec) if not isinstance(url, Path))
    for url in (*(tool.url for tool in tools.http), *apis, *(server.url for server in tools.mcp)):
        yield from _of_url(str(url or ""))
    for program in tools.mcp:
        environment = {name: value.get_secret_value().strip() for name, value in program.env.items()}
        yield from environment.items()
        for text in (*environment.values(), *program.args):
            yield from (("password", password) for password in _URL_PASSWORD.findall(text))
        for before, argument in zip(["", *program.args], program.args, strict=False):
            flag, _, given = argument.partition("=") if argument.startswith("-") else (before, "", argument)
            if flag.startswith("-") and SECRET_NAME.search(flag):
                yield flag, given


def _of_header(name: str, value: str) -> Iterator[tuple[str, str]]:
    # The last word, since a key is also quoted without its `Bearer`.
    yield name, value.rpartition(" ")[2]
    if name.lower() == "cookie":
        yield from ((name, pair.partition("=")[2]) for pair in value.split(";"))


def _of_url(url: str) -> Iterator[tuple[str, str]]:
    parts = urlsplit(url)
    if parts.password:
        yield "password", unquote(parts.password)
        yield "password", base64.b64encode(unquote(f"{parts.username}:{parts.password}").encode()).decode()
    yield from (("path", part) for part in parts.path.split("/") if looks_secret(unquote(part)))
    yield from ((name, value) for name, value in parse_qsl(parts.query) if looks_secret(value, name))


def _could_be_secret(name: str, value: str) -> bool:
    """Anything shorter would match ordinary text, as `AUTH_MODE=basic` would."""
    is_odd = len(value) >= 6 and not value.isalpha()
    return len(value) >= MIN_SECRET_LENGTH or (is_odd and bool(SECRET_NAME.search(name)))


def _spellings(values: Iterable[str]) -> tuple[str, ...]:
    """As they are, and as they look inside JSON or a URL. The longest come first, since one may hold another."""
    found = set()
    for value in values:
        escaped = json.dumps(value)[1:-1]
        found |= {value, escaped, escaped.replace("/", r"\/"), quote(value, safe="")}
    return tuple(sorted(found, key=len, reverse=True))


@dataclass(frozen=True, repr=False)
class Secrets:
    _in_errors: tuple[str, ...]
    # Only those named as secrets, since a result may rightly hold a configured path or account id.
    _in_results: tuple[str, ...]

    @classmethod
    def of(cls, tools: Tools) -> "Secrets":
        named = [pair for pair in _named_values(tools) if _could_be_secret(*pair)]
        return cls(
            _spellings(value for _, value in named),
            _spellings(value for name, value in named if SECRET_NAME.search(name)),
        )

    def including(self, granted: Collection[str]) -> "Secrets":
        """With tokens, or the values of headers that hold them, however short they are."""
        if not granted:
            return self
        tokens = _spellings(filter(None, (value.rpartition(" ")[2] for value in granted)))
        return Secrets(tokens + self._in_errors, tokens + self._in_results)

    def in_error(self, text: str, limit: int) -> str:
        return _hidden_and_cut(text, self._in_errors, limit)

    def in_result(self, text: str, limit: int) -> str:
        return _hidden_and_cut(text, self._in_results, limit)


def _hidden_and_cut(text: str, secrets: tuple[str, ...], limit: int) -> str:
    longest = max(map(len, secrets), default=0)
    text = clean(text[: limit + longest + 1])
    too_long = len(text.encode()) > limit
    for secret in secrets:
        text = text.replace(secret, "[hidden]")
    if not too_long and len(text.encode()) <= limit:
        return text
    notice = f"\n[The result was cut here: it is longer than {limit} bytes (limits.tool_result_bytes).]"
    # What was read may end in the first half of a secret, which nothing above would match.
    kept = text[: max(0, len(text) - longest)].encode()[: max(0, limit - len(notice))]
    return kept.decode(errors="ignore") + notice
