"""What the tool service and the router offer, remembered briefly to spare each run two calls."""

from collections.abc import Sequence

from cachetools import TTLCache

from runyard.kit.errors import InvalidArgument, NotFound
from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.v1.message_pb2 import ToolDefinition
from runyard.v1.router_pb2 import ListModelsRequest, ModelStatus
from runyard.v1.tool_pb2 import ListToolsRequest

REMEMBER_SECONDS = 5


class Offerings:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._tools: TTLCache[tuple[str, ...], Sequence[ToolDefinition]] = TTLCache(1024, REMEMBER_SECONDS)
        self._models: TTLCache[tuple[str, ...], Sequence[ModelStatus]] = TTLCache(1024, REMEMBER_SECONDS)

    async def tools(self, caller: Caller, names: Sequence[str] = ()) -> Sequence[ToolDefinition]:
        """These tools, or all that serve the caller's tenant. An unknown one is InvalidArgument."""
        key = (caller.tenant, *names)
        if (tools := self._tools.get(key)) is None:
            try:
                reply = await self._peers.call(caller, self._peers.tool.ListTools, ListToolsRequest(names=names))
            except NotFound as error:
                raise InvalidArgument(error.reason, error.message) from None
            tools = self._tools[key] = reply.tools
        return tools

    async def models(self, caller: Caller, names: Sequence[str]) -> Sequence[ModelStatus]:
        """The models behind these names, in order. An unknown one is InvalidArgument."""
        key = tuple(names) or ("default",)
        if (models := self._models.get(key)) is None:
            reply = await self._peers.call(caller, self._peers.router.ListModels, ListModelsRequest(models=key))
            models = self._models[key] = reply.models
        return models
