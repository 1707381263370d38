"""Channels to the services, and stubs that carry a credential."""

import functools
import ipaddress
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

from runyard.v1 import (
    admin_pb2_grpc,
    agents_pb2_grpc,
    cases_pb2_grpc,
    memory_pb2_grpc,
    orchestrator_pb2_grpc,
    retrieval_pb2_grpc,
    router_pb2_grpc,
    tool_pb2_grpc,
)

DEFAULT_SERVER = "127.0.0.1:50051"
# Each stub, and the service that answers it.
STUBS = {
    "orchestrator": (orchestrator_pb2_grpc.OrchestratorServiceStub, "orchestrator"),
    "agents": (agents_pb2_grpc.AgentServiceStub, "orchestrator"),
    "cases": (cases_pb2_grpc.CaseServiceStub, "orchestrator"),
    "admin": (admin_pb2_grpc.AdminServiceStub, "orchestrator"),
    "retrieval": (retrieval_pb2_grpc.RetrievalServiceStub, "retrieval"),
    "memory": (memory_pb2_grpc.MemoryServiceStub, "memory"),
    "router": (router_pb2_grpc.ModelRouterServiceStub, "router"),
    "tool": (tool_pb2_grpc.ToolServiceStub, "tool"),
}
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    # Calls have no deadline, since runs and uploads may be long. Pings notice a frozen server instead.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class Tls:
    """PEM files. `ca_file` defaults to the public authorities; the next two are for mutual TLS."""

    ca_file: str | Path | None = None
    cert_file: str | Path | None = None
    key_file: str | Path | None = None
    # Addresses to reach without TLS all the same.
    exempt: Collection[str] = ()

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file must be given together")
        files = (self.ca_file, self.key_file, self.cert_file)
        return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def open_channels(module: Any, server: str | None, peers: Mapping[str, str], tls: Tls | bool | None) -> dict[str, Any]:
    """A channel for each service, from `grpc` or `grpc.aio`."""

    @functools.cache
    def channel(address: str) -> Any:
        local = all(map(is_loopback, address.replace(" ", "").split(",")))
        options: list[tuple[str, object]] = [*_OPTIONS, ("grpc.enable_http_proxy", int(not local))]
        # A key leaves this machine unencrypted only on request.
        plaintext = address in tls.exempt if isinstance(tls, Tls) else local if tls is None else not tls
        if "," in address:
            # Otherwise the certificate is checked against the whole list.
            options.append(("grpc.ssl_target_name_override", address.partition(",")[0].strip()))
            address = ("ipv6:" if address.startswith("[") else "ipv4:") + address.replace(" ", "")
        if plaintext:
            return module.insecure_channel(address, options)
        return module.secure_channel(address, (tls if isinstance(tls, Tls) else Tls()).credentials(), options)

    server = server or os.environ.get("RUNYARD_SERVER") or DEFAULT_SERVER
    for address in (server, *peers.values()):
        if address.startswith(("http://", "https://")):
            raise ValueError(f"{address} is a URL; give the gRPC address as HOST:PORT, such as {DEFAULT_SERVER}")
    return {service: channel(peers.get(service, server)) for _, service in STUBS.values()}


def credential(api_key: str | None, user: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or os.environ.get("RUNYARD_API_KEY", "")).strip()
    if not key:
        raise ValueError("no API key: pass api_key or set RUNYARD_API_KEY")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key holds characters that no key has")
    if user == "":
        # The server would take it for no user at all, and act as the key's own.
        raise ValueError("the user to act for is empty")
    return ("authorization", f"Bearer {key}"), *([("runyard-user", quote(user, safe="@"))] if user else [])


class Method:
    """One RPC of a stub. It is called like gRPC's own, and adds the credential."""

    def __init__(self, send: Callable[..., Any], path: str, metadata: tuple[tuple[str, str], ...]) -> None:
        self._send, self._metadata = send, metadata
        self.name = path.rpartition("/")[2]

    def __call__(self, request: Any, *, metadata: Any = None, **options: Any) -> Any:
        return self._send(request, metadata=(*self._metadata, *(metadata or ())), **options)


class SignedChannel:
    """Stands in for a channel while a stub is built."""

    def __init__(self, channel: Any, metadata: tuple[tuple[str, str], ...]) -> None:
        self._channel, self._metadata = channel, metadata

    def __getattr__(self, kind: str) -> Callable[..., Method]:
        return lambda path, **codecs: Method(getattr(self._channel, kind)(path, **codecs), path, self._metadata)
