"""Keeps the operator's credentials out of errors: a server that refuses a key often quotes it."""

from collections.abc import Iterator

from runyard.kit.settings.tool import GrpcTool, HttpTool, McpServer, Tools

# A shorter value is a version or a flag, and would match ordinary words.
MIN_LENGTH = 8


def _credentials(tools: Tools) -> Iterator[str]:
    servers: list[HttpTool | GrpcTool | McpServer] = [*tools.http, *tools.grpc, *tools.mcp]
    for server in servers:
        # The last word, since a key is also quoted without its `Bearer`.
        yield from (value.get_secret_value().rpartition(" ")[2] for value in server.headers.values())
        if not isinstance(server, GrpcTool) and server.url:
            yield server.url.password or ""
            # One plain word, as in `?action=transfer`, is no key.
            yield from (value for _, value in server.url.query_params() if not (value.isalpha() and value.islower()))
    yield from (value.get_secret_value().strip() for server in tools.mcp for value in server.env.values())


def masked(text: str, tools: Tools) -> str:
    for credential in sorted(_credentials(tools), key=len, reverse=True):
        if len(credential) >= MIN_LENGTH:
            text = text.replace(credential, "[hidden]")
    return text
