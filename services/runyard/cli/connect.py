"""Finds the mesh that a command talks to, or starts one for it."""

import asyncio
import functools
import os
import signal
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from runyard.cli.addresses import advertised
from runyard.cli.command import Mistake, Session
from runyard.cli.terminal import note
from runyard.client import Client, Tls
from runyard.client.connection import is_loopback
from runyard.kit.folder import ROOT_KEY_FILE, FolderBusy
from runyard.kit.settings import Settings

if TYPE_CHECKING:
    from runyard.mesh.process import Process

# A person is waiting, and can try again.
RETRY_SECONDS = 3


def connect(session: Session) -> Client:
    settings, server = session.settings, os.environ.get("RUNYARD_SERVER", "").strip()
    peers = settings.peers.model_dump(exclude_none=True)
    if server:
        peers.pop("orchestrator", None)
        ours = is_loopback(server) and bool(_local_servers(settings))
        return _client(session, server, peers, _tls(settings), may_use_folder_key=ours)
    if not _local_servers(settings):
        with suppress(FolderBusy):
            process = session.cleanup.enter_context(one_off_mesh(settings))
            session.one_off = True
            note("No server is running, so this command starts a mesh of its own.")
            return _client(session, process.grpc_address, {}, False)
    local = _local_servers(settings)
    if not local:
        raise Mistake(f"the server on {settings.data_dir} has just stopped; try again")
    # A server's private loopback port needs no TLS, but services that run elsewhere may.
    return _client(session, next(iter(local.values())), peers | local, _tls(settings, exempt=local.values()))


def _local_servers(settings: Settings) -> dict[str, str]:
    return {name: address for name, address in advertised(settings.data_dir).items() if name != "gateway"}


def _tls(settings: Settings, exempt: Collection[str] = ()) -> Tls | bool | None:
    tls = settings.tls
    if tls.ca_file or tls.cert_file:
        return Tls(tls.ca_file, tls.cert_file, tls.key_file, exempt)
    return False if tls.allow_plaintext else None


def _client(
    session: Session, server: str, peers: dict[str, str], tls: Tls | bool | None, may_use_folder_key: bool = True
) -> Client:
    settings, key = session.settings, os.environ.get("RUNYARD_API_KEY")
    key_file = settings.data_dir / ROOT_KEY_FILE
    if not key and settings.auth.admin_key:
        key = settings.auth.admin_key.get_secret_value()
    if not key and may_use_folder_key and key_file.exists():
        key = key_file.read_text()
    if not key:
        raise Mistake("no API key: set RUNYARD_API_KEY, or give the server's configuration with --config")
    try:
        return Client(server, key, user=session.user or None, tls=tls, peers=peers, retry_seconds=RETRY_SECONDS)
    except ValueError as error:
        raise Mistake(str(error)) from None


@contextmanager
def one_off_mesh(settings: Settings) -> Iterator["Process"]:
    """Runs on a thread, so that a prompt never holds it up. Raises FolderBusy if a server takes the folder."""
    import uvloop

    from runyard.kit.telemetry import log_json
    from runyard.mesh.process import run_process

    log_json(settings.log_level if "log_level" in settings.model_fields_set else "error")
    started: Future[Any] = Future()
    stopping = threading.Event()
    say_busy = functools.cache(lambda: note(f"Another command holds {settings.data_dir}; waiting for its turn to end."))

    def on_busy() -> None:
        if stopping.is_set() or _local_servers(settings):
            raise FolderBusy
        say_busy()

    async def serving() -> None:
        async with run_process(settings, one_off=True, on_busy=on_busy) as process:
            started.set_result(process)
            await asyncio.to_thread(stopping.wait)

    with ThreadPoolExecutor(1, "mesh") as thread:
        ended = thread.submit(uvloop.run, serving())
        try:
            wait([started, ended], return_when=FIRST_COMPLETED)
            if ended.done():
                ended.result()
            yield started.result()
        finally:
            stopping.set()
            # Another Ctrl-C does not wait for the drain. It is a crash, which runs survive.
            handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
            wait([ended])
            signal.signal(signal.SIGINT, handler)
