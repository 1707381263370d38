"""What the tool service and the router offer, remembered briefly to spare each run two calls."""

from collections.abc import Mapping, Sequence

from cachetools import TTLCache

from runyard.kit.errors import InvalidArgument, NotFound
from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.v1.message_pb2 import ToolDefinition
from runyard.v1.router_pb2 import ListModelsRequest, ModelStatus
from runyard.v1.tool_pb2 import ListToolsRequest

REMEMBER_SECONDS = 5


def is_unseen(tool: ToolDefinition) -> bool:
    """It stands in for an operation of an API that shows its description only to users."""
    return bool(tool.credential) and not tool.address


class Offerings:
    def __init__(self, peers: Peers, own_tools: Mapping[str, ToolDefinition]) -> None:
        """The orchestrator's `own_tools` serve where they are named, unless the operator has one of that name."""
        self._peers, self._own_tools = peers, own_tools
        self.forget()

    def forget(self) -> None:
        """New caches, so that an answer which is still on its way goes into the old ones."""
        self._tools: TTLCache[tuple[str, ...], Sequence[ToolDefinition]] = TTLCache(1024, REMEMBER_SECONDS)
        self._models: TTLCache[tuple[str, ...], Sequence[ModelStatus]] = TTLCache(1024, REMEMBER_SECONDS)

    async def tools(self, caller: Caller, names: Sequence[str] = ()) -> Sequence[ToolDefinition]:
        """These tools, or all that serve the caller's tenant. An unknown one is InvalidArgument."""
        key, known = (caller.tenant, *names), self._tools
        if (tools := known.get(key)) is None:
            tools = await self._look_up(caller, list(names))
            if not any(map(is_unseen, tools)):  # The next run's token may bring the real one to light.
                known[key] = tools
        return tools

    async def _look_up(self, caller: Caller, names: list[str]) -> Sequence[ToolDefinition]:
        try:
            return (await self._peers.call(caller, self._peers.tool.ListTools, ListToolsRequest(names=names))).tools
        except NotFound as error:
            if not self._own_tools.keys() & names:
                raise InvalidArgument(error.reason, error.message) from None
        if len(names) == 1:
            return [self._own_tools[names[0]]]
        return [tool for name in names for tool in await self.tools(caller, [name])]

    async def models(self, caller: Caller, names: Sequence[str]) -> Sequence[ModelStatus]:
        """The models behind these names, in order. An unknown one is InvalidArgument."""
        key, known = tuple(names) or ("default",), self._models
        if (models := known.get(key)) is None:
            reply = await self._peers.call(caller, self._peers.router.ListModels, ListModelsRequest(models=key))
            models = known[key] = reply.models
        return models
