"""Settings for tools."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    HttpUrl,
    IPvAnyNetwork,
    PositiveFloat,
    SecretStr,
    StringConstraints,
    ValidationError,
    model_validator,
)

from runyard.kit.settings.base import ConfigPath, HeaderValue, Section

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]
Headers = dict[HeaderName, HeaderValue]

_EXPRESSION = re.compile(r"\{[?&+#./;]?[\w.,*-]+\}")
_SAFE_EXPRESSION = re.compile(r"\{(\w[\w.-]*|[?&][\w.,*-]+)\}")
_STAND_IN = "runyardexpression"


def _url_template(given: object) -> str:
    """The URL in its normal form, with its expressions as they were."""
    expressions = _EXPRESSION.findall(str(given))
    try:
        url = HttpUrl(_EXPRESSION.sub(_STAND_IN, str(given)))
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
    if _STAND_IN in f"{url.username}{url.password}{url.host}" or not all(map(_SAFE_EXPRESSION.fullmatch, expressions)):
        raise ValueError("arguments stand only in the path or the query, as `{name}` or `{?name,other}`")
    literal = str(url).partition("#")[0].replace("{", "%7B").replace("}", "%7D")
    return re.sub(_STAND_IN, lambda _: expressions.pop(0), literal)


class ToolPolicy(Section):
    effect: Literal["read", "idempotent", "write"] = "write"
    """What a repeat would do. A `write` never runs again unasked; the others do, under the same key."""
    approval: Literal["none", "owner", "reviewer"] | None = None
    """Who approves a call. By default nobody for a `read`, and the run's owner for the rest."""
    approval_when: str = ""
    """A CEL condition on `args`. Only calls that meet it, or make it fail, need approval."""
    timeout_seconds: PositiveFloat | None = None
    """The time for one try. By default, `limits.tool_seconds`."""
    bind: dict[str, str] = {}
    """Arguments that Runyard sets to `user`, `tenant` or `vars.NAME`, and hides from the model."""
    tenants: list[str] = ["default"]
    """Who may use it. `*` means all."""


class RemoteTools(ToolPolicy):
    name: str
    """What agents call it."""
    headers: Headers = {}
    """Sent with every request."""
    credential: str = ""
    """One of `credentials`, to send with each call. It takes the place of the same header in `headers`."""


class ServerTools(RemoteTools):
    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    """Its tools appear as `NAME.TOOL`."""
    tools: dict[str, ToolPolicy] = {}
    """Settings for single tools, by the server's own names for them. What is left out is as set for the server."""


class HttpTool(RemoteTools):
    description: str = ""
    """Tells the model what it is for."""
    method: Annotated[str, StringConstraints(to_upper=True, pattern=r"^[A-Za-z]+$")] = "POST"
    """With GET or HEAD, the tool is a `read` unless `effect` says otherwise."""
    url: Annotated[str, BeforeValidator(_url_template)]
    """Where calls go. `{name}` in its path or query stands for that argument. The reply's body is the result."""
    query: list[str] = []
    """Arguments that go in the query, although the request has a body."""
    header_arguments: dict[str, HeaderName] = {}
    """Arguments that go in headers, each with the name of its header."""
    body: Literal["json", "form", "none"] | None = None
    """How the other arguments are sent. With `none`, the default for GET, HEAD and DELETE, they go in the query."""
    ca_file: ConfigPath | None = None
    """The authority that signs the server's certificate. By default, the system's."""
    input_schema: dict[str, Any] = {"type": "object"}
    """The JSON Schema of the arguments."""


class OpenApi(ServerTools):
    spec: Annotated[HttpUrl | ConfigPath, Field(union_mode="left_to_right")]
    """An OpenAPI 3.0 or 3.1 description, as JSON or YAML: a file, or a URL that is read again every five minutes."""
    base_url: HttpUrl | None = None
    """What the description's paths are added to. By default, the first of its `servers`."""
    operations: list[str] = []
    """Globs for the ids of the operations to offer. By default, all. GET and HEAD are reads unless `effect` is set."""
    ca_file: ConfigPath | None = None
    """The authority that signs the server's certificate. By default, the system's."""


class GrpcTool(RemoteTools):
    description: str = ""
    """Tells the model what it is for. By default, the method's name."""
    target: str
    """The server, as `host:port`."""
    method: str = Field(pattern=r"^/?[\w.]+/\w+$")
    """A unary method, as `package.Service/Method`."""
    descriptor_set: ConfigPath | None = None
    """A file from `buf build` or `protoc --include_imports -o`. By default the server's reflection is asked."""
    tls: bool = False
    """Connect with TLS."""
    ca_file: ConfigPath | None = None
    """The authority that signs the server's certificate. It turns TLS on. By default, the system's."""


class McpServer(ServerTools):
    command: str | None = None
    """A program that speaks MCP on its standard input and output."""
    args: list[str] = []
    """The program's arguments."""
    env: dict[str, SecretStr] = {}
    """The program's environment, beside HOME, LOGNAME, PATH, SHELL, TERM and USER."""
    cwd: ConfigPath | None = None
    """The program's folder. By default, Runyard's own."""
    url: HttpUrl | None = None
    """A streamable HTTP server, in place of `command`."""
    connect_seconds: PositiveFloat = 30
    """The time that the server has to start and list its tools."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either `command` or `url`")
        if self.command and self.credential:
            raise ValueError("a program takes no `credential`; give it one in `env`")
        return self


class Records(Section):
    name: str
    """What the model calls this table."""
    description: str = ""
    """Tells the model what it holds."""
    file: ConfigPath
    """A `.json` list of objects, or a `.csv` or `.tsv` table with a header, in UTF-8. It is read at the start."""
    user_field: str | None = Field(default=None, min_length=1)
    """If set, users find only the records that have their own name in this field."""
    tenants: list[str] = ["default"]
    """Who may read it. `*` means all."""


class WebSearch(Section):
    engine: Literal["brave", "searxng"]
    """Which API to speak."""
    url: HttpUrl | None = None
    """The engine's base address. SearXNG needs one."""
    api_key: HeaderValue | None = None
    """Brave needs one."""
    tenants: list[str] = ["default"]
    """Who may search. `*` means all."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        needed = "api_key" if self.engine == "brave" else "url"
        if not getattr(self, needed):
            raise ValueError(f"{self.engine} needs `{needed}`")
        return self


class WebFetch(Section):
    trusted_hosts: list[str] = []
    """Hosts whose pages are fetched without asking."""
    allowed_networks: list[IPvAnyNetwork] = []
    """Private addresses that may be fetched all the same, such as `10.1.0.0/16` for an intranet."""
    tenants: list[str] = ["*"]
    """Who may fetch. `*` means all."""
    allowed_networks_tenants: list[str] = ["default"]
    """Who may reach `allowed_networks`. `*` means all."""


class Tools(Section):
    http: list[HttpTool] = []
    openapi: list[OpenApi] = []
    grpc: list[GrpcTool] = []
    mcp: list[McpServer] = []
    records: list[Records] = []
    web_search: WebSearch | None = None
    web_fetch: WebFetch = WebFetch()

    @property
    def remote(self) -> list[RemoteTools]:
        return [*self.http, *self.openapi, *self.grpc, *self.mcp]


class ToolSettings(Section):
    tools: Tools = Tools()
