"""The agents that a caller may run."""

from collections.abc import Mapping

from runyard.gateway.upstream import Upstream
from runyard.kit.errors import NotFound
from runyard.v1.agents_pb2 import AgentEntry, GetAgentRequest, ListAgentsRequest


def _runnable(entry: AgentEntry) -> bool:
    return entry.HasField("published") and not entry.archived


async def list_agents(upstream: Upstream, headers: Mapping[str, str]) -> list[AgentEntry]:
    entries: list[AgentEntry] = []
    asked = ListAgentsRequest(page_size=200)
    while True:
        page = await upstream.call("AgentService/ListAgents", asked, headers)
        entries += filter(_runnable, page.agents)
        if not page.next_page_token:
            return entries
        asked.page_token = page.next_page_token


async def get_agent(upstream: Upstream, headers: Mapping[str, str], name: str) -> AgentEntry:
    entry: AgentEntry = await upstream.call("AgentService/GetAgent", GetAgentRequest(name=name), headers)
    if not _runnable(entry):
        raise NotFound("AGENT_NOT_FOUND", f"{entry.name} has no published version to run")
    return entry
