"""Follows runs for one HTTP caller, with that caller's credential."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from google.protobuf.message import Message

from runyard.client.following import Link
from runyard.client.patience import Patience
from runyard.gateway.upstream import METHODS, Upstream
from runyard.kit.errors import InvalidArgument, Outage
from runyard.v1.orchestrator_pb2 import ExportRunRequest, ExportRunResponse
from runyard.v1.run_pb2 import CreateRunRequest, Run, RunEvent

# How long a request waits for an orchestrator to come back.
OUTAGE_SECONDS = 10
CREDENTIALS_HEADER = "runyard-credentials"


def _tokens_in(headers: Mapping[str, str]) -> dict[str, str]:
    """Other people's protocols have no field for a user's tokens, but their clients can all send a header."""
    lines = [value for name, value in headers.items() if name == CREDENTIALS_HEADER]
    pairs = [entry.strip().partition("=") for line in lines for entry in line.split(",") if entry.strip()]
    if not all(name and token for name, _, token in pairs):
        raise InvalidArgument("BAD_HEADER", f"{CREDENTIALS_HEADER} takes NAME=TOKEN, with commas between several")
    return {name: token for name, _, token in pairs}


class HttpLink(Link):
    """It raises Outage once that time is up, or halfway through this gateway's drain."""

    retry_seconds = reconnect_seconds = OUTAGE_SECONDS

    def __init__(self, upstream: Upstream, headers: Mapping[str, str]) -> None:
        self._upstream, self._headers = upstream, headers

    async def call(self, method: str, request: Message) -> Any:
        """One attempt at any unary RPC of the orchestrator."""
        return await self._upstream.call(f"OrchestratorService/{method}", request, self._headers)

    async def create(self, request: CreateRunRequest) -> Run:
        request.credentials.update(_tokens_in(self._headers) | dict(request.credentials))
        return await super().create(request)

    async def log(self, run_id: str) -> ExportRunResponse:
        """The run and its events so far."""
        asked = ExportRunRequest(id=run_id, without_model_requests=True, without_attachments=True)
        export: ExportRunResponse = await self.call("ExportRun", asked)
        return export

    async def _call(self, method: str, request: Message, seconds: float | None) -> Run:
        async with asyncio.timeout(seconds):
            run: Run = await self.call(method, request)
        return run

    async def _stream(self, method: str, request: Message) -> AsyncGenerator[RunEvent, None]:
        rpc = METHODS[f"OrchestratorService/{method}"]
        replies = self._upstream.replies(rpc, request.SerializeToString(), self._headers, patient=True)
        async with aclosing(replies):
            async for reply in replies:
                yield RunEvent.FromString(reply)

    async def _recover(self, error: Exception, patience: Patience) -> None:
        if not isinstance(error, Outage) or self._upstream.draining.done() or (delay := patience.delay()) is None:
            raise error
        await asyncio.sleep(delay)
