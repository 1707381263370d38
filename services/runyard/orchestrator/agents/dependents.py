"""The teams and triggers that stop working when an agent is archived, or kept for admins."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from sqlalchemy import Connection, select

from runyard.orchestrator.agents.editing import ENTRIES, named
from runyard.orchestrator.agents.tables import agent_versions, agents
from runyard.orchestrator.agents.team import BUILT_IN, name_of, references
from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import Problem

# Each agent's newest version, and during a rollout its stable one.
_IN_USE = select(agent_versions.c.definition).where(
    agent_versions.c.tenant == agents.c.tenant,
    agent_versions.c.name == agents.c.name,
    agent_versions.c.version.in_([agents.c.version, agents.c.stable_version]),
    ~agents.c.archived,
)


class Starter(NamedTuple):
    """A trigger, and the agent that it starts."""

    name: str
    agent: str
    as_admin: bool


StartersOf: TypeAlias = Callable[[Connection, str], Iterable[Starter]]


class Dependents:
    def __init__(self, starters_of: StartersOf) -> None:
        self._starters_of = starters_of

    def of_archiving(self, connection: Connection, tenant: str, name: str) -> list[Problem]:
        # A built-in agent of the same name takes its place.
        if name in BUILT_IN:
            return []
        found = self._find(connection, tenant, name)
        return [Problem(message=f"The {what} will fail while {name!r} is archived.") for what, _ in found]

    def of_publishing(self, connection: Connection, tenant: str, agent: Agent, path: str = "") -> list[Problem]:
        """Call it before the agent is written: only a change from everyone to admins breaks anything."""
        if agent.access != "admin":
            return []
        if (
            (row := connection.execute(ENTRIES.where(named(tenant, agent.name))).first())
            and row.version
            and row.admin_only
        ):
            return []
        return [
            Problem(
                field=f"{path}access",
                message=f"The {what} will fail without an admin's rights, as it uses {agent.name!r}.",
            )
            for what, as_admin in self._find(connection, tenant, agent.name)
            if not as_admin
        ]

    def _find(self, connection: Connection, tenant: str, name: str) -> list[tuple[str, bool]]:
        """Each that reaches the agent through any number of teams, and whether it runs as an admin."""
        teams_with: defaultdict[str, list[Agent]] = defaultdict(list)
        for row in connection.execute(_IN_USE.where(agents.c.tenant == tenant)):
            team = Agent.FromString(row.definition)
            for _, member in references(team):
                teams_with[name_of(member)].append(team)
        reached, found = [name], []
        for member in reached:
            for team in teams_with[member]:
                if team.name not in reached:
                    reached.append(team.name)
                    found.append((f"team {team.name!r}", team.access == "admin"))
        starters = (each for each in self._starters_of(connection, tenant) if name_of(each.agent) in reached)
        return found + [(f"trigger {each.name!r}", each.as_admin) for each in starters]
