"""Settings for tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, HttpUrl, IPvAnyNetwork, PositiveFloat, SecretStr, model_validator

from runyard.kit.settings.base import ConfigPath, HeaderValue, Section

Headers = dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")], HeaderValue]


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
    url: HttpUrl
    """Arguments are POSTed here as JSON, with an Idempotency-Key header. The body is the result."""
    input_schema: dict[str, Any] = {"type": "object"}
    """The JSON Schema of the arguments."""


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
    grpc: list[GrpcTool] = []
    mcp: list[McpServer] = []
    records: list[Records] = []
    web_search: WebSearch | None = None
    web_fetch: WebFetch = WebFetch()


class ToolSettings(Section):
    tools: Tools = Tools()
