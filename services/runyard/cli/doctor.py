"""`runyard doctor`. It lists models and never calls one, so it spends no money."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Iterator
from typing import Literal, NamedTuple

import grpc
import httpx2
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runyard import ext
from runyard.cli.command import Exit, Session, command, explain, new_group
from runyard.cli.follow import TINY_MODEL
from runyard.cli.output import write_json
from runyard.cli.terminal import write
from runyard.kit.errors import Outage, StartupError
from runyard.kit.folder import create_folder
from runyard.kit.rpc.transport import peer_channel
from runyard.kit.settings import Settings
from runyard.kit.sql import SQLITE_FILE, open_database
from runyard.kit.sql.formats import WrongFormat
from runyard.kit.sql.readiness import check_ready
from runyard.router.endpoints import VENDOR_OF_API, endpoints
from runyard.v1 import admin_pb2, memory_pb2, retrieval_pb2, router_pb2, tool_pb2

commands = new_group()
PATIENCE_SECONDS = 10
LOW_DISK_BYTES = 2**30
VENDOR_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


class Finding(NamedTuple):
    status: Literal["ok", "warning", "problem"]
    subject: str
    detail: str
    fix: str = ""


@command(commands)
def doctor(session: Session) -> None:
    """Check every store, peer, provider and tool, and say what to fix. Exits with 1 on a problem."""
    findings = []
    for finding in _examine(session):
        findings.append(finding)
        if not session.json:
            write(f"{finding.status:8} {finding.subject}: {finding.detail}")
            if finding.fix and finding.status != "ok":
                write(f"{'':8} {finding.fix}")
    if session.json:
        write_json([finding._asdict() for finding in findings])
    raise typer.Exit(Exit.FAILED if any(finding.status == "problem" for finding in findings) else Exit.OK)


def _examine(session: Session) -> Iterator[Finding]:
    try:
        settings = session.settings
        providers = endpoints(settings)
    except StartupError as error:
        yield Finding("problem", "configuration", str(error), "Correct it, and run this again.")
        return
    yield Finding("ok", "configuration", "valid")
    remote = bool(os.environ.get("RUNYARD_SERVER"))

    async def dependencies() -> list[Finding]:
        checks: list[Awaitable[Finding]] = []
        checks += [_database(settings)] if settings.database_url or not remote else []
        checks += [_redis(settings.redis_url.get_secret_value())] if settings.redis_url else []
        checks += [_qdrant(settings)] if settings.qdrant_url else []
        checks += [_peer(name, address, settings) for name, address in settings.peers if address]
        checks += [_provider(endpoint) for endpoint in providers.values() if endpoint.api != "local"]
        checks += [_issuer(issuer.issuer, issuer.jwks_url) for issuer in settings.auth.jwt if issuer.jwks_url]
        return await asyncio.gather(*checks)

    found = asyncio.run(dependencies())
    yield from found
    # With no database a mesh cannot start, and would only say the same again.
    if remote or found[0].status != "problem":
        yield from _mesh(session)


async def _database(settings: Settings) -> Finding:
    try:
        if not settings.database_url:
            create_folder(settings.data_dir)
        is_new = not settings.database_url and not (settings.data_dir / SQLITE_FILE).exists()
        async with open_database(settings, may_migrate=is_new) as database:
            await check_ready(database)
    except (StartupError, Outage) as error:
        if isinstance(error.__cause__, WrongFormat):
            return Finding("problem", "database", str(error), "Migrate it, or use the release that it is for.")
        return Finding("problem", "database", str(error), "Check database_url and its server, or data_dir.")
    if settings.database_url:
        return Finding("ok", "database", "PostgreSQL answers")
    free = shutil.disk_usage(settings.data_dir).free
    detail = f"SQLite in {settings.data_dir}, with {free / 2**30:.1f} GiB free"
    return Finding("warning" if free < LOW_DISK_BYTES else "ok", "database", detail, "Free some disk space.")


async def _redis(url: str) -> Finding:
    from redis import Redis, RedisError

    try:
        with Redis.from_url(url, socket_timeout=PATIENCE_SECONDS, socket_connect_timeout=PATIENCE_SECONDS) as redis:
            await asyncio.to_thread(redis.ping)
    except (RedisError, ValueError) as error:
        return Finding("problem", "redis", str(error), "Check redis_url and its server.")
    return Finding("ok", "redis", "it answers")


async def _peer(name: str, address: str, settings: Settings) -> Finding:
    subject, fix = f"peer {name}", f"Check that `runyard serve {name}` runs at {address}, and peers.{name} and tls."
    service = f"runyard.v1.{'ModelRouter' if name == 'router' else name.capitalize()}Service"
    try:
        async with peer_channel(address, settings.tls) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            reply = await health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE_SECONDS)  # type: ignore
    except StartupError as error:
        return Finding("problem", subject, str(error), fix)
    except grpc.aio.AioRpcError as error:
        elsewhere = error.code() == grpc.StatusCode.NOT_FOUND
        return Finding("problem", subject, "another service runs there" if elsewhere else str(error.details()), fix)
    if reply.status != reply.SERVING:
        return Finding("problem", subject, "it is not ready", "Check its database, and read its log.")
    return Finding("ok", subject, f"{address} is serving")


async def _get(subject: str, url: str, headers: dict[str, str], setting: str, key_setting: str = "") -> Finding:
    try:
        async with (
            httpx2.AsyncClient(timeout=PATIENCE_SECONDS) as http,
            http.stream("GET", url, headers=headers) as got,
        ):
            status = got.status_code
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        return Finding("problem", subject, f"no answer: {error or 'it timed out'}", f"Check {setting} and the network.")
    if status in (401, 403) and key_setting:
        return Finding("problem", subject, f"the key was rejected (HTTP {status})", f"Check {key_setting}.")
    if status != 200:
        # Not every compatible server lists its models.
        verdict: Literal["warning", "problem"] = "warning" if status in (404, 405, 429, 501) else "problem"
        return Finding(verdict, subject, f"it answers with HTTP {status}", f"Check {setting}.")
    return Finding("ok", subject, "it answers")


def _qdrant(settings: Settings) -> Awaitable[Finding]:
    headers = {"api-key": settings.qdrant_api_key.get_secret_value()} if settings.qdrant_api_key else {}
    return _get(
        "qdrant", f"{str(settings.qdrant_url).rstrip('/')}/collections", headers, "qdrant_url", "qdrant_api_key"
    )


def _issuer(name: str, jwks_url: str) -> Awaitable[Finding]:
    return _get(f"issuer {name}", jwks_url, {}, "its jwks_url")


async def _provider(endpoint: ext.Endpoint) -> Finding:
    subject, setting, key = f"provider {endpoint.name}", f"providers.{endpoint.name}", endpoint.api_key
    if not (vendor := VENDOR_OF_API.get(endpoint.api)):
        return Finding("warning", subject, f"not checked: the {endpoint.api} API has no free call", "Try a run.")
    base = (endpoint.base_url or os.environ.get(f"{vendor.upper()}_BASE_URL") or VENDOR_URLS[vendor]).rstrip("/")
    if vendor == "anthropic":
        url, headers = f"{base}/v1/models", {"x-api-key": key or "none", "anthropic-version": "2023-06-01"}
    else:
        # OpenRouter lists its models to anyone.
        path = "key" if endpoint.name == "openrouter" else "models"
        url, headers = f"{base}/{path}", {"authorization": f"Bearer {key or 'none'}"}
    keys = f"{setting}.api_key, or the vendor's key in the environment"
    return await _get(subject, url, headers | dict(endpoint.headers), f"{setting}.base_url", keys)


def _mesh(session: Session) -> Iterator[Finding]:
    """What the services themselves report."""
    for subject, check in {
        "mesh": _caller,
        "models": _models,
        "tools": _tools,
        "retrieval": _retrieval,
        "memory": _memory,
    }.items():
        try:
            yield from check(session)
        except Exception as error:
            if not (explained := explain(error)):
                raise
            fix = "Check RUNYARD_SERVER, RUNYARD_API_KEY and peers, or the setting that the message names."
            yield Finding("problem", subject, "; ".join(explained[1]), fix)
            if check is _caller:
                return


def _caller(session: Session) -> Iterator[Finding]:
    caller = session.client.call(session.client.admin.WhoAmI, admin_pb2.WhoAmIRequest())
    state = "it starts" if session.one_off else "it is being served"
    yield Finding("ok", "mesh", f"{state}, and knows you as {caller.user} of {caller.tenant}")


def _models(session: Session) -> Iterator[Finding]:
    for model in session.client.call(session.client.router.ListModels, router_pb2.ListModelsRequest()).models:
        subject = f"model {model.name}"
        if model.HasField("resting_until"):
            yield Finding("problem", subject, f"it is resting: {model.resting_reason}", "Check its provider and name.")
        elif model.name.startswith(TINY_MODEL):
            yield Finding("warning", subject, "it is tiny", "Set a provider's key, or models.default.")
        elif not model.priced:
            yield Finding("warning", subject, "it has no price, so cost limits refuse it", "Add it to prices.")
        else:
            yield Finding("ok", subject, f"used as {', '.join(model.aliases)}")


def _tools(session: Session) -> Iterator[Finding]:
    request = tool_pb2.ListToolsRequest(with_status=True)
    for tool in session.client.call(session.client.tool.ListTools, request).statuses:
        fix = f"Check its server, and its entry under tools.{tool.origin}."
        yield Finding("ok" if tool.healthy else "problem", f"tool {tool.name}", tool.problem or tool.origin, fix)


def _retrieval(session: Session) -> Iterator[Finding]:
    session.client.call(session.client.retrieval.ListCollections, retrieval_pb2.ListCollectionsRequest(page_size=1))
    yield Finding("ok", "retrieval", "it answers")


def _memory(session: Session) -> Iterator[Finding]:
    session.client.call(session.client.memory.ListConversations, memory_pb2.ListConversationsRequest(page_size=1))
    yield Finding("ok", "memory", "it answers")
