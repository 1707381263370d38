"""Checks the agents that extensions add, as a process starts."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import select

from runyard.ext import Problems
from runyard.ext.extension import Extension
from runyard.kit.errors import FailedPrecondition, StartupError, Unavailable
from runyard.kit.identity import ROOT
from runyard.kit.rpc.handlers import violations_of
from runyard.kit.sql import Database
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.checks import own_problems
from runyard.orchestrator.agents.tables import agents
from runyard.orchestrator.agents.team import BUILT_IN, Team
from runyard.v1.agent_pb2 import Agent, Trigger

log = logging.getLogger(__name__)

PEER_SECONDS = 10


async def check_installed(database: Database, catalog: Catalog, extensions: Sequence[Extension]) -> None:
    deadline = asyncio.get_running_loop().time() + PEER_SECONDS
    for extension in extensions:
        for agent in extension.agents:
            tenant = next((each for each in extension.tenants_of.get(agent.name, ()) if each != "*"), ROOT.tenant)
            stop_at(extension, agent, violations_of(agent).items())
            stop_at(extension, agent, own_problems(agent, catalog.strategies))
            stop_at(extension, agent, installed_team(catalog, agent.name, tenant).problems(agent))
            stop_at(extension, agent, await _taken(database, agent))
            stop_at(extension, agent, await _peer_problems(catalog, agent, tenant, deadline))


def installed_team(catalog: Catalog, name: str, tenant: str = ROOT.tenant) -> Team:
    """What an extension adds may serve any tenant, so it can lean on no tenant's agents."""
    return catalog.team(tenant, [name], BUILT_IN)


def stop_at(extension: Extension, item: Agent | Trigger, problems: Problems) -> None:
    if said := "; ".join(f"{field}: {message}" for field, message in problems):
        raise StartupError(f"{type(item).__name__.lower()} {item.name!r} of extension {extension.name}: {said}")


async def _taken(database: Database, agent: Agent) -> Problems:
    rows = await database.fetch(select(agents.c.tenant).where(agents.c.name == agent.name, ~agents.c.archived))
    return [("name", f"tenant {row.tenant!r} already has an agent of this name") for row in rows]


async def _peer_problems(catalog: Catalog, agent: Agent, tenant: str, deadline: float) -> Problems:
    """A process must start while its peers are down. Each run checks its tools and models again."""
    try:
        async with asyncio.timeout_at(deadline):
            return await catalog.peer_problems(replace(ROOT, tenant=tenant), agent)
    except (Unavailable, FailedPrecondition, TimeoutError):
        log.warning("an agent's tools and models could not be checked yet", extra={"agent": agent.name})
        return []
