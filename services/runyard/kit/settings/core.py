"""Settings that every service shares."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, SecretStr, ValidationInfo

from runyard.kit.settings.base import ConfigPath, Section
from runyard.kit.signatures import SECRET_PREFIX, can_sign

KIB, MIB, GIB = 2**10, 2**20, 2**30


def _host_and_port(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return address


Address = Annotated[str, AfterValidator(_host_and_port)]
Target = Annotated[str, BeforeValidator(lambda value: ",".join(value) if isinstance(value, list) else value)]


class Grpc(Section):
    listen: Address = "127.0.0.1:50051"
    """Where this process serves gRPC."""
    max_connection_age_seconds: PositiveFloat = 300
    """Callers reconnect this often, and so find new replicas. Open calls are left to finish."""


class Peers(Section):
    """Each is `host:port`, balanced over all the host's addresses, or a list of `IP:port`."""

    orchestrator: Target | None = None
    """The orchestrator's address. By default, this process."""
    router: Target | None = None
    """The router's address. By default, this process."""
    tool: Target | None = None
    """The tool service's address. By default, this process."""
    retrieval: Target | None = None
    """The retrieval service's address. By default, this process."""
    memory: Target | None = None
    """The memory service's address. By default, this process."""


class Tls(Section):
    cert_file: ConfigPath | None = None
    """This process's certificate chain. It turns TLS on for gRPC and HTTP, and is shown to peers."""
    key_file: ConfigPath | None = None
    """The certificate's private key."""
    ca_file: ConfigPath | None = None
    """The authority that signs peers' and callers' certificates. By default, the system's."""
    require_client_cert: bool = False
    """Mutual TLS: refuse a caller with no certificate from `ca_file`."""
    allow_plaintext: bool = False
    """Listen beyond loopback without TLS. Meant for a service mesh that encrypts for you."""


class Limits(Section):
    max_steps: PositiveInt = 10
    """Model calls by an agent each time that it is called, unless it sets its own."""
    max_tool_calls: PositiveInt = 50
    """Tool calls in a run, unless the agent sets its own."""
    offered_tools: PositiveInt = 64
    """The tools that one model request holds. An agent with more finds them with `tool_search`."""
    member_depth: PositiveInt = 10
    """How deep teams may nest."""
    member_calls: PositiveInt = 200
    """Calls to members in a run."""
    run_seconds: PositiveFloat = 600
    """A run's time, not counting waits, unless the agent sets its own."""
    tool_seconds: PositiveFloat = 60
    """A tool call's time, unless the tool sets its own."""
    approval_seconds: PositiveFloat = 7 * 86400
    """The wait for an approval before a call, which is then skipped, and for any other answer or event that names no
    time of its own. An unknown outcome waits for ever."""
    wait_seconds: PositiveFloat = 366 * 86400
    """The longest that a model or a strategy may sleep, or wait for an event."""
    unheard_messages: PositiveInt = 100
    """Events that a run holds before it waits for them, and likewise messages that its agent has yet to be given."""
    input_bytes: PositiveInt = MIB
    """A run's input, a message, event or answer to it, or a search query."""
    attachment_bytes: PositiveInt = 20 * MIB
    """All of a run's attachments."""
    attachment_bytes_in_flight: PositiveInt = 48 * MIB
    """The attachments of one router's open model calls, which take three times as much memory. Further calls with
    attachments wait their turn. As much again is kept for users and tenants who have no such call open."""
    json_depth: PositiveInt = Field(default=64, le=200)
    """Nesting of JSON in HTTP requests, run inputs and tool arguments. Schemas and answers may nest 64 levels."""
    tool_result_bytes: PositiveInt = 256 * KIB
    """A longer tool result is cut, with a notice."""
    document_bytes: PositiveInt = 100 * MIB
    """A document as uploaded."""
    unpacked_document_bytes: PositiveInt = GIB
    """A document once unpacked."""
    history_window: PositiveInt = 50
    """Messages of the conversation that a run sees, unless the agent sets its own."""
    active_runs: PositiveInt = 1000
    """Runs that one replica works on at once. More are queued, as are those that it has no time to start. Up to half as
    many again are kept for tenants, keys and users that hold few, and for runs that are already under way."""
    active_runs_per_tenant: PositiveInt | None = None
    """The most that one tenant may hold on a replica, with nothing kept on top. By default there is no such cap."""
    queued_runs: PositiveInt = 1000
    """Runs that may wait to start, in the whole mesh. Whoever has filled the queue is then refused, with the time at
    which to retry. Up to three eighths as many again are kept for tenants, keys and users that have few in it."""
    runs_per_second_per_user: PositiveInt = 1000
    """New runs. More are refused, with the time at which to retry."""


def _signing_secret(secret: SecretStr) -> SecretStr:
    if not can_sign(secret.get_secret_value()):
        raise ValueError(f"must not be empty, and must be base64 after `{SECRET_PREFIX}`")
    return secret


Event = Literal["approval.pending", "wait.pending", "run.finished"]


class Webhook(Section):
    url: str = Field(pattern="^https?://")
    """Where to POST."""
    secret: Annotated[SecretStr, AfterValidator(_signing_secret)]
    """Signs each delivery by the Standard Webhooks scheme."""
    events: list[Event] = list(get_args(Event))
    """What to announce. `wait.pending` is for any wait but an approval or a timer."""
    tenants: list[str] = ["default"]
    """Whose runs to announce. `*` means all."""


def _extension_source(text: str, info: ValidationInfo) -> str:
    """A path for a file, and for a module that lies beside the configuration. Otherwise the module's name."""
    folder: Path = (info.context or Path()).absolute()
    named = folder / Path(text).expanduser() if "/" in text else folder / text.replace(".", "/")
    if text.endswith(".py"):
        return str(folder / Path(text).expanduser())
    return str(next(filter(Path.is_file, [named / "__init__.py", Path(f"{named}.py")]), text))


class CoreSettings(Section):
    data_dir: ConfigPath = Field(default=Path(".runyard"), validate_default=True)
    """Holds the SQLite database, the vector index and generated secrets."""
    database_url: SecretStr | None = None
    """A PostgreSQL URL. By default, SQLite in `data_dir`."""
    database_connections: PositiveInt = 10
    """The most PostgreSQL connections that one process opens."""
    synchronous_replication: bool = False
    """PostgreSQL's standbys never lack a commit, so a failover does not count as a restore."""
    redis_url: SecretStr | None = None
    """Shares the queue, live text, rate limits and breakers between replicas."""
    grpc: Grpc = Grpc()
    peers: Peers = Peers()
    tls: Tls = Tls()
    limits: Limits = Limits()
    webhooks: list[Webhook] = []
    extensions: list[Annotated[str, Field(min_length=1), AfterValidator(_extension_source)]] = []
    """Python files or modules that each hold an `extension`."""
    lease_seconds: PositiveFloat = 2.5
    """How long a silent replica keeps its runs. It keeps its tool calls twice as long."""
    drain_seconds: PositiveFloat = 20
    """How long a stopping process waits for calls in flight. Writes always get their full time."""
    retention_days: PositiveFloat | None = None
    """Delete runs that finished longer ago than this. By default nothing is deleted."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe log line that is written."""
