"""The agents that a caller may run: built in, from extensions, and their tenant's own."""

from sqlalchemy import select

from runyard.ext.extension import collect
from runyard.kit.errors import NotFound, PermissionDenied, suggest
from runyard.kit.identity import Caller
from runyard.kit.node import Node
from runyard.orchestrator.agents.roster import Roster
from runyard.orchestrator.agents.tables import agents
from runyard.orchestrator.directory import Directory
from runyard.orchestrator.strategies import BUILTIN
from runyard.v1.agent_pb2 import Agent


class Catalog:
    def __init__(self, node: Node, directory: Directory) -> None:
        self._node, self._directory = node, directory
        extensions = [BUILTIN, *node.extensions]
        self.strategies = collect("strategy", extensions, lambda extension: extension.strategies)
        self.installed = collect("agent", extensions, lambda extension: extension.agents)

    async def pin(self, caller: Caller, reference: str) -> tuple[str, dict[str, Agent]]:
        reference = reference or "assistant"
        roster = await Roster(caller.tenant, self.installed, [reference]).fetch(self._node.database)
        if reference not in roster.agents:
            rows = await self._node.database.fetch(select(agents.c.name).where(agents.c.tenant == caller.tenant))
            known = [*self.installed, *(row.name for row in rows)]
            raise NotFound("AGENT_NOT_FOUND", f"no agent {reference!r}{suggest(reference, known)}")
        roster.check(reference, self._node.settings.limits.member_depth)
        for agent in roster.agents.values():
            if agent.access == "admin" and not caller.is_admin:
                raise PermissionDenied("WRONG_ROLE", f"agent {agent.name!r} is for admins")
            agent.strategy = agent.strategy or "tool_loop"
            if agent.name == "assistant":
                agent.tools.extend(tool.name for tool in await self._directory.tools(caller) if tool.builtin)
        return reference, roster.agents
