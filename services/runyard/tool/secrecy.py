"""Keeps the operator's secrets out of results: a server may echo a key, or quote one that it refuses."""

from collections.abc import Iterator, Sequence

from runyard.kit.settings.tool import GrpcTool, HttpTool, McpServer, Tools
from runyard.tool.addresses import MIN_SECRET_LENGTH, SECRET_NAME, looks_secret


def _named_values(tools: Tools) -> Iterator[tuple[str, str]]:
    servers: list[HttpTool | GrpcTool | McpServer] = [*tools.http, *tools.grpc, *tools.mcp]
    for server in servers:
        # The last word, since a key is also quoted without its `Bearer`.
        yield from ((name, value.get_secret_value().rpartition(" ")[2]) for name, value in server.headers.items())
        if not isinstance(server, GrpcTool) and server.url:
            yield "password", server.url.password or ""
            yield from (("path", part) for part in (server.url.path or "").split("/") if looks_secret(part))
            yield from ((name, value) for name, value in server.url.query_params() if looks_secret(value, name))
    yield from ((name, value.get_secret_value().strip()) for server in tools.mcp for name, value in server.env.items())


def _hidden(text: str, values: Sequence[str]) -> str:
    for value in values:
        text = text.replace(value, "[hidden]")
    return text


class Secrets:
    def __init__(self, tools: Tools) -> None:
        named = [pair for pair in _named_values(tools) if len(pair[1]) >= MIN_SECRET_LENGTH]
        named.sort(key=lambda pair: len(pair[1]), reverse=True)
        self._all = [value for _, value in named]
        self._secret = [value for name, value in named if SECRET_NAME.search(name)]

    def hidden_in_error(self, text: str) -> str:
        return _hidden(text, self._all)

    def hidden_in_result(self, text: str) -> str:
        """Only those named as secrets, since a result may rightly hold a configured path or account id."""
        return _hidden(text, self._secret)
