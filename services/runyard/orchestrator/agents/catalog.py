"""The agents that a caller may run: built in, from extensions, and their tenant's own."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from sqlalchemy import Connection, select

from runyard.ext import Extension, Problems
from runyard.ext.extension import collect
from runyard.ext.problems import under
from runyard.ext.text import suggest
from runyard.kit.errors import InvalidArgument, NotFound, PermissionDenied
from runyard.kit.identity import Caller, serves
from runyard.kit.sharing import offload
from runyard.kit.sql import Database
from runyard.orchestrator.agents.checks import own_problems, refuse
from runyard.orchestrator.agents.collections import hand_down_context
from runyard.orchestrator.agents.offerings import Offerings
from runyard.orchestrator.agents.rollouts import Placing
from runyard.orchestrator.agents.tables import agents
from runyard.orchestrator.agents.team import BUILT_IN, Team, copy_of, name_of, references
from runyard.orchestrator.strategies import BUILTIN, builtin_tools
from runyard.v1.agent_pb2 import Agent


def require_access(caller: Caller, name: str, admin_only: bool) -> None:
    if admin_only and not caller.writes_agents:
        raise PermissionDenied("WRONG_ROLE", f"agent {name!r} is for admins")


def _require_author(caller: Caller) -> None:
    if not caller.writes_agents:
        raise PermissionDenied("WRONG_ROLE", "drafts are for admins and authors")


class Catalog:
    def __init__(self, database: Database, offerings: Offerings, loaded: Sequence[Extension], max_depth: int) -> None:
        self._database, self._offerings, self._max_depth = database, offerings, max_depth
        extensions = [BUILTIN, *loaded]
        self.strategies = collect("strategy", extensions, lambda extension: extension.strategies)
        self._installed = collect("agent", extensions, lambda extension: extension.agents)
        # A tenant may publish its own agent under a built-in name, but not under an extension's.
        self.reserved = {name: agent for name, agent in self._installed.items() if name not in BUILT_IN}
        self._tenants_of = {name: tenants for each in extensions for name, tenants in each.tenants_of.items()}

    def installed_for(self, tenant: str) -> dict[str, Agent]:
        installed = self._installed.items()
        return {name: agent for name, agent in installed if serves(self._tenants_of.get(name, ["*"]), tenant)}

    def _reserved_for(self, tenant: str) -> dict[str, Agent]:
        return {name: agent for name, agent in self.installed_for(tenant).items() if name in self.reserved}

    async def pin(
        self, caller: Caller, reference: str, versions: Mapping[str, int], conversation: str | None = None
    ) -> tuple[str, dict[str, Agent]]:
        """The root's key, and a copy of every agent that a run may use, by the reference that names it.

        `conversation` is an id, or empty for a new one. With None a bare name is the newest version, rollout or not.
        """
        if reference.endswith("@draft"):
            draft = await self.draft(caller, name_of(reference))
            refuse(await self.problems(caller, draft))
            root, team = draft.name, self.team(caller.tenant, [draft.name], {draft.name: draft})
        elif reference.endswith("@drafts"):
            root = name_of(reference)
            team = await self._drafted_team(caller, root)
        else:
            root = reference or "assistant"
            team = Team(caller.tenant, self._reserved_for(caller.tenant), [root], self._max_depth, versions=versions)
        placing = None if conversation is None else Placing(self._database, caller, conversation, name_of(root))
        pinned = (await team.fetch(self._database, placing.versions if placing else None)).agents
        if root not in pinned:
            raise await self.not_found(caller, root)
        team.check(root)
        for agent in pinned.values():
            require_access(caller, agent.name, agent.access == "admin")
            await self.equip(caller, agent)
            agent.strategy = agent.strategy or "tool_loop"
            for node in agent.graph.nodes:
                if node.member and node.member not in agent.members:
                    agent.members.append(node.member)
        hand_down_context(pinned)
        for agent in pinned.values():
            if agent.strategy == "hierarchical" and agent.coordinator:
                _lead(agent, pinned[agent.coordinator])
        return root, pinned

    async def _drafted_team(self, caller: Caller, root: str) -> Team:
        _require_author(caller)
        query = select(agents.c.name, agents.c.draft).where(
            agents.c.tenant == caller.tenant, agents.c.draft.is_not(None), ~agents.c.archived
        )
        drafts = {row.name: Agent.FromString(row.draft) for row in await self._database.fetch(query)}
        team = await Team(caller.tenant, self._reserved_for(caller.tenant), [root], self._max_depth, drafts).fetch(
            self._database
        )
        for agent in team.agents.values():
            if agent.name in drafts:
                refuse(under(agent.name, await self.definition_problems(caller, agent)))
        return team

    def team(self, tenant: str, wanted: Iterable[str], unpublished: Mapping[str, Agent] | None = None) -> Team:
        return Team(tenant, {**self._reserved_for(tenant), **(unpublished or {})}, wanted, self._max_depth)

    async def equip(self, caller: Caller, agent: Agent) -> None:
        """A built-in agent has whichever of the built-in tools are set up."""
        if agent == BUILT_IN.get(agent.name):
            agent.tools.extend(builtin_tools(agent, await self._offerings.tools(caller)))

    async def draft(self, caller: Caller, name: str) -> Agent:
        _require_author(caller)
        query = select(agents.c.draft).where(agents.c.tenant == caller.tenant, agents.c.name == name)
        if (row := await self._database.fetch_one(query)) is None or row.draft is None:
            raise NotFound("DRAFT_NOT_FOUND", f"agent {name!r} has no draft")
        return Agent.FromString(row.draft)

    async def not_found(self, caller: Caller, reference: str) -> NotFound:
        query = select(agents.c.name, agents.c.version).where(agents.c.tenant == caller.tenant, ~agents.c.archived)
        if not caller.writes_agents:
            query = query.where(agents.c.version > 0, ~agents.c.admin_only)
        newest = {row.name: row.version for row in await self._database.fetch(query)}
        name, installed = name_of(reference), self.installed_for(caller.tenant)
        if name in installed and name not in newest:
            hint = f"; {name!r} is installed, and has no versions"
        elif name in newest:
            hint = f"; its newest version is {newest[name]}" if newest[name] else "; it is a draft, not yet published"
        else:
            hint = suggest(name, [*installed, *newest])
        return NotFound("AGENT_NOT_FOUND", f"no agent {reference!r}{hint}")

    async def problems(self, caller: Caller, agent: Agent) -> Problems:
        """Everything that would stop this agent from being published now."""
        team = await self.team(caller.tenant, [agent.name], {agent.name: agent}).fetch(self._database)
        return [*await self.definition_problems(caller, agent), *team.problems(agent)]

    def team_problems(self, connection: Connection, tenant: str, written: Sequence[Agent]) -> list[Problems]:
        """For each of these newest versions: among the newest members, and among those that a rollout holds back."""
        names = [agent.name for agent in written]
        newest = self.team(tenant, names).read(connection)
        members = [member for agent in written for _, member in references(agent)]
        stable = self.team(tenant, members).read(connection, stable=True)
        return [[*newest.problems(agent)] or [*stable.problems(agent)] for agent in written]

    async def definition_problems(self, caller: Caller, agent: Agent) -> Problems:
        return [
            *self.name_problems(agent.name),
            *await offload(list, own_problems(agent, self.strategies)),
            *await self.peer_problems(caller, agent),
        ]

    def name_problems(self, name: str) -> Problems:
        if name in self.reserved:
            yield "name", f"{name!r} comes from an extension; choose another name"

    async def peer_problems(self, caller: Caller, agent: Agent) -> Problems:
        """Tools and models that the tool service and the router do not know."""
        problems = []
        lookups: list[tuple[str, Sequence[str], Callable[[Caller, Sequence[str]], Awaitable[object]]]] = [
            ("tools", agent.tools, self._offerings.tools),
            ("model", agent.model, self._offerings.models),
        ]
        for field, names, look_up in lookups:
            for index, name in enumerate(names):
                try:
                    await look_up(caller, [name])
                except InvalidArgument as error:
                    problems.append((f"{field}[{index}]", error.message))
        return problems


def _lead(team: Agent, coordinator: Agent) -> None:
    """A hierarchical team speaks as its coordinator: with that agent's instructions, model, tools and context."""
    own = copy_of(team)
    team.instructions = "\n\n".join(filter(None, [coordinator.instructions, own.instructions]))
    team.model[:] = coordinator.model or own.model
    team.tools[:] = dict.fromkeys([*own.tools, *coordinator.tools])
    team.model_settings.MergeFrom(coordinator.model_settings)
    team.context.MergeFrom(coordinator.context)
    team.limits.MergeFrom(coordinator.limits)
    team.limits.MergeFrom(own.limits)
