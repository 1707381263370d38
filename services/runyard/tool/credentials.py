"""Keeps the operator's credentials out of results: a server may echo a key, or quote one that it refuses."""

import re
from collections.abc import Iterator, Sequence

from runyard.kit.settings.tool import GrpcTool, HttpTool, McpServer, Tools

# A shorter value is a version or a flag, and would match ordinary words.
MIN_LENGTH = 8
_SECRET_NAME = re.compile("auth|cookie|credential|key|pass|secret|token", re.IGNORECASE)


def _named_values(tools: Tools) -> Iterator[tuple[str, str]]:
    servers: list[HttpTool | GrpcTool | McpServer] = [*tools.http, *tools.grpc, *tools.mcp]
    for server in servers:
        # The last word, since a key is also quoted without its `Bearer`.
        yield from ((name, value.get_secret_value().rpartition(" ")[2]) for name, value in server.headers.items())
        if not isinstance(server, GrpcTool) and server.url:
            yield "password", server.url.password or ""
            # One plain word, as in `?action=transfer`, is no key.
            yield from (pair for pair in server.url.query_params() if not (pair[1].isalpha() and pair[1].islower()))
    yield from ((name, value.get_secret_value().strip()) for server in tools.mcp for name, value in server.env.items())


def _hidden(text: str, values: Sequence[str]) -> str:
    for value in values:
        text = text.replace(value, "[hidden]")
    return text


class Credentials:
    def __init__(self, tools: Tools) -> None:
        named = [pair for pair in _named_values(tools) if len(pair[1]) >= MIN_LENGTH]
        named.sort(key=lambda pair: len(pair[1]), reverse=True)
        self._all = [value for _, value in named]
        self._secret = [value for name, value in named if _SECRET_NAME.search(name)]

    def hidden_in_error(self, text: str) -> str:
        return _hidden(text, self._all)

    def hidden_in_result(self, text: str) -> str:
        """Only those named as secrets, since a result may rightly hold a configured path or account id."""
        return _hidden(text, self._secret)
