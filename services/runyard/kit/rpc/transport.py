"""Options and credentials for gRPC servers and channels."""

import ipaddress
from pathlib import Path

import grpc

from runyard.kit.errors import StartupError
from runyard.kit.settings.core import MIB, Tls

MAX_MESSAGE_BYTES = 64 * MIB
Options = list[tuple[str, int | str]]

_SIZES: Options = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
]
SERVER_OPTIONS: Options = [
    *_SIZES,
    # Otherwise a second server silently shares the port.
    ("grpc.so_reuseport", 0),
    # Accept peers' pings, and ping quiet streams so that proxies keep them open.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # This much of a request is taken in before it is read. Left to measure the line, gRPC would take all of it.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MIB),
    # By default gRPC cancels calls once 1,000 wait for a handler, which a burst of runs reaches.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
]
LOCAL_OPTIONS: Options = [*_SIZES, ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
PEER_OPTIONS: Options = [
    *LOCAL_OPTIONS,
    ("grpc.lb_policy_name", "round_robin"),
    # A frozen peer is noticed within five seconds.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
]


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_listener(setting: str, address: str, tls: Tls) -> None:
    if bool(tls.cert_file) != bool(tls.key_file):
        raise StartupError("tls.cert_file and tls.key_file must be set together")
    if tls.require_client_cert and not (tls.ca_file and tls.cert_file):
        raise StartupError("tls.require_client_cert needs tls.ca_file, tls.cert_file and tls.key_file")
    if not (tls.cert_file or tls.allow_plaintext or is_loopback(address)):
        raise StartupError(
            f"{setting} is {address}, beyond loopback, and keys would travel unencrypted. Set tls.cert_file and "
            "tls.key_file, or tls.allow_plaintext if a service mesh encrypts for you."
        )


def read_tls_file(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise StartupError(f"cannot read the TLS file {path}: {error.strerror}") from None


def peer_channel(target: str, tls: Tls) -> grpc.aio.Channel:
    options = list(PEER_OPTIONS)
    if "," in target:
        addresses = target.removeprefix("ipv4:").removeprefix("ipv6:").replace(" ", "")
        target = ("ipv6:" if addresses.startswith("[") else "ipv4:") + addresses
        # Otherwise a certificate is checked against the whole list.
        options.append(("grpc.ssl_target_name_override", addresses.partition(",")[0]))
    if not (tls.cert_file or tls.ca_file):
        return grpc.aio.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(
        read_tls_file(tls.ca_file), read_tls_file(tls.key_file), read_tls_file(tls.cert_file)
    )
    return grpc.aio.secure_channel(target, credentials, options)
