"""A provider's client, made on first use."""

import asyncio

from runyard.ext import Endpoint, Fault, ModelClient, Provider, ProviderError
from runyard.kit.node import Lifecycle


class Connection:
    """It lasts through a reload that leaves its endpoint as it was."""

    def __init__(self, provider: Provider, endpoint: Endpoint, lifecycle: Lifecycle) -> None:
        self._provider, self._endpoint, self._lifecycle = provider, endpoint, lifecycle
        self._connecting: asyncio.Task[ModelClient | Exception] | None = None

    async def client(self) -> ModelClient:
        connecting = self._connecting = self._connecting or self._lifecycle.spawn(asyncio.to_thread(self._connect))
        client = connecting.result() if connecting.done() else await asyncio.shield(connecting)
        if isinstance(client, Exception):
            if self._connecting is connecting:
                self._connecting = None
            raise client
        return client

    def _connect(self) -> ModelClient | Exception:
        try:
            return self._provider.connect(self._endpoint)
        except ProviderError as error:
            return error
        except Exception as error:
            return ProviderError(Fault.REJECTED, f"`providers.{self._endpoint.name}` cannot be set up: {error}")

    async def aclose(self) -> None:
        if self._connecting and not isinstance(client := await self._connecting, Exception):
            await client.close()
