"""`runyard serve`."""

import asyncio
import functools
import gc
import logging
import resource
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from typing import Annotated

import typer
import uvloop

from runyard.cli.addresses import advertise
from runyard.cli.command import Session, command, new_group
from runyard.cli.hangups import Hangups
from runyard.cli.terminal import write
from runyard.kit.allocator import trim_heap
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.settings import Settings
from runyard.kit.telemetry import log_json
from runyard.mesh import SERVICES
from runyard.mesh.process import Process, run_process

log = logging.getLogger(__name__)
commands = new_group()
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@command(commands)
def serve(
    session: Session,
    services: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SERVICES)}. By default, all.")
    ] = None,
) -> None:
    """Serve the mesh until SIGTERM or Ctrl-C, then hand its runs over. SIGHUP reloads its settings."""
    hangups = Hangups(session.config)
    settings = session.settings
    log_json(settings.log_level)

    def greet(process: Process) -> None:
        embedded = not settings.database_url and {"gateway", "orchestrator"} <= set(services or SERVICES)
        # The link signs its reader in, so it must never reach a log.
        if embedded and process.tokens and sys.stdout.isatty():
            write(f"\nConsole (the link works once): {console_link(settings, process.http_address, process.tokens)}\n")

    serve_until_stopped(settings, services or SERVICES, greet, hangups)


def console_link(settings: Settings, http_address: str, tokens: MeshTokens) -> str:
    from runyard.orchestrator.admin.sign_in import sign_in_code

    address = http_address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    return f"{'https' if settings.tls.cert_file else 'http'}://{address}/#code={sign_in_code(tokens)}"


def serve_until_stopped(
    settings: Settings, services: Collection[str], when_ready: Callable[[Process], None], hangups: Hangups | None = None
) -> None:
    @functools.cache
    def say_busy() -> None:
        log.warning(f"another Runyard process holds {settings.data_dir}; waiting for it to end")

    async def serving() -> None:
        loop, task, stopping = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
        started = False

        def stop(number: int) -> None:
            if stopping.is_set() and number == signal.SIGINT:
                # A second Ctrl-C does not wait. It is a crash, which runs survive.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            stopping.set()
            if task and not started:
                task.cancel()

        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, stop, number)
        async with run_process(settings, services, on_busy=say_busy) as process:
            started = True
            # What start-up still holds lives for ever, and what it freed can go back to the system.
            gc.freeze()
            trim_heap()
            with (
                advertise(settings.data_dir, services, process.local_address, process.http_address),
                hangups.heeded(process.reload, stopping.set) if hangups else nullcontext(),
            ):
                addresses = {"grpc": process.grpc_address, "http": process.http_address}
                log.info("serving", extra={"services": list(services), **addresses})
                when_ready(process)
                await stopping.wait()
            log.info("draining")
        log.info("stopped")

    _allow_many_connections()
    with suppress(asyncio.CancelledError):
        uvloop.run(serving())


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses to go above this one.
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
