"""The client's link to the orchestrator, over blocking gRPC or asyncio's."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from runyard.client.errors import RunyardError
from runyard.client.following import Link
from runyard.client.patience import Patience
from runyard.v1.run_pb2 import Run, RunEvent


class GrpcLink(Link):
    """Everything that blocks or suspends is behind the four abstract methods."""

    def __init__(self, orchestrator: Any, retry_seconds: float, reconnect_seconds: float) -> None:
        self._orchestrator, self.retry_seconds, self.reconnect_seconds = orchestrator, retry_seconds, reconnect_seconds

    @abstractmethod
    async def _reply(self, call: Any) -> Any: ...

    @abstractmethod
    async def _next(self, call: Any) -> Any:
        """A stream's next message, or None at its end."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def invoke(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Calls one of the program's own functions, sync or async."""

    async def send(self, method: Any, request: Callable[[], Any], repeatable: bool, seconds: float) -> Any:
        """Any unary call, tried for `seconds`. One that is not repeatable goes again only if it was refused."""
        patience = Patience(seconds)
        while True:
            try:
                return await self._reply(method(request()))
            except grpc.RpcError as failure:
                await self._recover(failure, patience, repeatable)

    async def _call(self, method: str, request: Message, seconds: float | None) -> Run:
        try:
            run: Run = await self._reply(getattr(self._orchestrator, method)(request, timeout=seconds))
        except grpc.RpcError as failure:
            if seconds and RunyardError.from_rpc(failure).code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError from None
            raise
        return run

    async def _stream(self, method: str, request: Message) -> AsyncGenerator[RunEvent, None]:
        call = getattr(self._orchestrator, method)(request)
        try:
            while event := await self._next(call):
                yield event
        finally:
            call.cancel()

    async def _recover(self, error: Exception, patience: Patience, repeatable: bool = True) -> None:
        if not isinstance(error, grpc.RpcError):
            raise error
        error, delay = RunyardError.from_rpc(error), None
        if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and error.retry_after is not None:
            delay = patience.delay(error.retry_after)
        elif error.is_outage and repeatable:
            delay = patience.delay()
        if delay is None:
            raise error from None
        await self._sleep(delay)
