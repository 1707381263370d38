"""Checks the agents and triggers that extensions add, and stores the triggers, as a process starts."""

import asyncio
import logging

from sqlalchemy import Connection, select

from runyard.ext.extension import Extension, ExtensionError, collect
from runyard.kit.errors import FailedPrecondition, StartupError, Unavailable
from runyard.kit.identity import ROOT
from runyard.kit.node import Node
from runyard.kit.rpc.handlers import violations_of
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.checks import Problems, own_problems
from runyard.orchestrator.agents.editing import take_turn
from runyard.orchestrator.agents.tables import agents
from runyard.orchestrator.agents.team import BUILT_IN, Team
from runyard.orchestrator.triggers.definitions import delete_trigger, set_trigger, trigger_problems
from runyard.orchestrator.triggers.tables import triggers
from runyard.v1.agent_pb2 import Agent, Trigger

log = logging.getLogger(__name__)

PEER_SECONDS = 10


async def install(node: Node, catalog: Catalog) -> None:
    try:
        wanted = collect("trigger", node.extensions, lambda extension: extension.triggers)
    except ExtensionError as error:
        raise StartupError(str(error)) from error
    deadline = asyncio.get_running_loop().time() + PEER_SECONDS
    for extension in node.extensions:
        for agent in extension.agents:
            _stop_at(extension, agent, violations_of(agent).items())
            _stop_at(extension, agent, own_problems(agent, catalog.strategies))
            _stop_at(extension, agent, _installed(catalog, agent.name).problems(agent))
            _stop_at(extension, agent, await _taken(node, agent))
            _stop_at(extension, agent, await _peer_problems(catalog, agent, deadline))
        for trigger in extension.triggers:
            _stop_at(extension, trigger, violations_of(trigger).items())
            _stop_at(extension, trigger, trigger_problems(trigger, _installed(catalog, trigger.agent)))
            if trigger.HasField("webhook") and not trigger.webhook.secret:
                _stop_at(extension, trigger, [("webhook.secret", "an extension's webhook must bring its own")])

    def store(connection: Connection) -> None:
        take_turn(connection, ROOT.tenant)
        stale = select(triggers.c.name).where(triggers.c.from_extension, triggers.c.name.not_in(wanted))
        for name in connection.scalars(stale).all():
            delete_trigger(connection, ROOT, name, from_extension=True)
        for extension in node.extensions:
            for trigger in extension.triggers:
                try:
                    set_trigger(connection, ROOT, trigger, _installed(catalog, trigger.agent), from_extension=True)
                except FailedPrecondition as error:
                    _stop_at(extension, trigger, [("name", error.message)])

    if not node.one_off:
        await node.database.transact(store)


def _installed(catalog: Catalog, name: str) -> Team:
    """What an extension adds serves every tenant, so it can lean on no tenant's agents."""
    return catalog.team(ROOT.tenant, [name], BUILT_IN)


def _stop_at(extension: Extension, item: Agent | Trigger, problems: Problems) -> None:
    if said := "; ".join(f"{field}: {message}" for field, message in problems):
        raise StartupError(f"{type(item).__name__.lower()} {item.name!r} of extension {extension.name}: {said}")


async def _taken(node: Node, agent: Agent) -> Problems:
    rows = await node.database.fetch(select(agents.c.tenant).where(agents.c.name == agent.name, ~agents.c.archived))
    return [("name", f"tenant {row.tenant!r} already has an agent of this name") for row in rows]


async def _peer_problems(catalog: Catalog, agent: Agent, deadline: float) -> Problems:
    """A process must start while its peers are down. Each run checks its tools and models again."""
    try:
        async with asyncio.timeout_at(deadline):
            return await catalog.peer_problems(ROOT, agent)
    except (Unavailable, FailedPrecondition, TimeoutError):
        log.warning("an agent's tools and models could not be checked yet", extra={"agent": agent.name})
        return []
