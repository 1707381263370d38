"""The router's end of a local model's process."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from runyard.ext import Fault, ProviderError

WORKER = "runyard.router.providers.local.worker"
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    # Otherwise a failed assertion in llama.cpp starts a debugger.
    "GGML_NO_BACKTRACE": "1",
    # Threads that spin while they wait for one another take the very cores that they wait for, on a busy machine.
    "GOMP_SPINCOUNT": "1000",
}
DEATHS: dict[int, str] = {
    -signal.SIGKILL: "its process was killed; it may be out of memory",
    -signal.SIGILL: "this CPU lacks instructions that llama.cpp was built with, such as AVX2",
}
MARKER_LIKE = re.compile(r"<[^\s<>]+>|\[[A-Z_/]+\]")


@dataclass(frozen=True)
class Server:
    http: httpx2.AsyncClient
    takes_tools: bool
    # The tokens with which the chat template marks turns and calls.
    markers: list[str]


class ModelProcess:
    """Starts on first use and again after a failure.

    It opens no port. It listens on a Unix socket in a folder that only this user can enter.
    """

    def __init__(self, model: str, window: int, threads: int | None) -> None:
        self._model, self._arguments = model, [model, str(window), str(threads or 0)]
        self._starting: asyncio.Task[Server | ProviderError] | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._held = AsyncExitStack()

    async def server(self) -> Server:
        """The load goes on if this is cancelled."""
        if self._starting is None or (self._starting.done() and not self._alive):
            self._starting = asyncio.create_task(self._start())
        if isinstance(started := await asyncio.shield(self._starting), ProviderError):
            raise started
        return started

    @property
    def _alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def _start(self) -> Server | ProviderError:
        await self._held.aclose()
        try:
            return await _inspect(await self._spawn())
        except (OSError, httpx2.HTTPError) as error:
            await self._held.aclose()
            return ProviderError(Fault.NOT_FOUND, f"cannot load the local model {self._model!r}: {error}")

    async def _spawn(self) -> httpx2.AsyncClient:
        socket = Path(tempfile.mkdtemp(prefix="runyard-"), "model.sock")
        self._held.callback(shutil.rmtree, socket.parent, ignore_errors=True)
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", WORKER, str(socket), *self._arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=ENVIRONMENT | os.environ,
            # Ctrl-C is for Runyard, which then ends this process.
            start_new_session=True,
        )
        self._held.push_async_callback(_end, process)
        assert process.stdout
        if not (line := await process.stdout.readline()):
            raise ChildProcessError(DEATHS.get(await process.wait(), "llama.cpp crashed on it"))
        if problem := json.loads(line):
            raise ChildProcessError(problem)
        transport = httpx2.AsyncHTTPTransport(uds=str(socket), verify=False, limits=httpx2.Limits(keepalive_expiry=0))
        # No timeout: a request waits its turn in silence, and a slow CPU takes minutes to read a long prompt.
        http = httpx2.AsyncClient(base_url="http://localhost", transport=transport, timeout=None, trust_env=False)
        return await self._held.enter_async_context(http)

    async def close(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        await self._held.aclose()


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()


async def _inspect(http: httpx2.AsyncClient) -> Server:
    facts = (await http.get("/props")).raise_for_status().json()
    markers = []
    for text in sorted(set(MARKER_LIKE.findall(facts["chat_template"] + facts["bos_token"] + facts["eos_token"]))):
        if len((await http.post("/tokenize", json={"content": text})).raise_for_status().json()["tokens"]) == 1:
            markers.append(text)
    return Server(http, facts["chat_template_caps"]["supports_tools"], markers)
