"""The router's end of a local model's process."""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from runyard.ext import Fault, ProviderError
from runyard.v1.message_pb2 import Usage

WORKER = Path(__file__).with_name("local_worker.py")
QUIET = {"RUST_LOG": "off", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_VERBOSITY": "error"}


@dataclass
class Reply:
    text: str = ""
    # Pairs of a tool's name and its arguments.
    calls: list[tuple[str, str]] = field(default_factory=list)
    cut: bool = False


class ModelProcess:
    """Starts on first use and again after a failure. It answers one request at a time."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._process: asyncio.subprocess.Process | None = None
        self._native_tools: bool | None = None
        self._turn = asyncio.Lock()
        self._numbers = count()

    async def load(self) -> bool:
        """Whether the model's chat template takes tools. The load goes on if this is cancelled."""
        async with self._turn:
            if self._process is None or self._process.returncode is not None:
                self._native_tools = None
                self._process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", WORKER, self._model),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    env={**QUIET, **os.environ},
                    limit=2**24,
                    # Ctrl-C is for Runyard, which then ends this process.
                    start_new_session=True,
                )
            if self._native_tools is None:
                loaded = await self._receive()
                if "error" in loaded:
                    await self.close()
                    cause = " ".join(loaded["error"].split())
                    raise ProviderError(Fault.NOT_FOUND, f"cannot load the local model {self._model!r}: {cause}")
                self._native_tools = bool(loaded["native_tools"])
            return self._native_tools

    async def ask(self, request: dict[str, Any], usage: Usage, write: Callable[[str], None] | None = None) -> Reply:
        """Takes the fields of mistralrs's ChatCompletionRequest, and adds to `usage`."""
        async with self._turn:
            number, reply, piece = next(self._numbers), Reply(), dict[str, Any]()
            self._send({"id": number, **request})
            try:
                while not piece.get("finish"):
                    if (received := await self._receive())["id"] != number:
                        continue
                    piece = received
                    if problem := piece.get("error"):
                        fault = Fault.TOO_LONG if "sequence length" in problem else Fault.REJECTED
                        raise ProviderError(fault, problem.partition(", perhaps")[0])
                    reply.text += piece["text"]
                    reply.calls += piece["calls"]
                    if write and piece["text"]:
                        write(piece["text"])
            except asyncio.CancelledError:
                self._send({"id": number})
                raise
        reply.cut = piece["finish"] == "length"
        usage.input_tokens += piece["usage"][0]
        usage.output_tokens += piece["usage"][1]
        return reply

    def _send(self, request: dict[str, Any]) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    async def _receive(self) -> Any:
        if self._process and self._process.stdout and (line := await self._process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        await self.close()
        raise ProviderError(Fault.UNAVAILABLE, f"the local model {self._model!r} stopped; it may be out of memory")

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
