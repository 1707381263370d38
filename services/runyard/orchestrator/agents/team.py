"""Follows references such as `writer@3` to the agents that they name, and on to those agents' members."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from sqlalchemy import Connection, bindparam, or_, select

from runyard.kit.errors import FailedPrecondition, NotFound
from runyard.kit.sql import Database, Record, column_text
from runyard.orchestrator.agents.tables import agent_versions, agents
from runyard.orchestrator.strategies import BUILTIN
from runyard.v1.agent_pb2 import Agent

# Gives the version of each agent that is being rolled out.
Choose: TypeAlias = Callable[[Sequence[Record]], Awaitable[dict[str, int]]]

BUILT_IN = {agent.name: agent for agent in BUILTIN.agents}
_VERSION = re.compile(r"[^@]*@([1-9][0-9]{0,8})")

_FIND = (
    select(
        agent_versions.c.definition,
        agents.c.version.label("newest"),
        *agents.c["name", "stable_version", "percent", "admin_only", "archived"],
    )
    .join_from(
        agents, agent_versions, (agent_versions.c.tenant == agents.c.tenant) & (agent_versions.c.name == agents.c.name)
    )
    .where(
        agents.c.tenant == bindparam("tenant"),
        agents.c.name.in_(bindparam("names", expanding=True)),
        or_(
            agent_versions.c.version == agents.c.version,
            agent_versions.c.version == agents.c.stable_version,
            agent_versions.c.version.in_(bindparam("versions", expanding=True)),
        ),
    )
)


def name_of(reference: str) -> str:
    return reference.partition("@")[0]


def version_in(reference: str) -> int:
    """0, which no version has, if it gives none."""
    return int(match[1]) if (match := _VERSION.fullmatch(reference)) else 0


def references(agent: Agent) -> Iterator[tuple[str, str]]:
    """Each field that names another agent, and what it says."""
    for index, member in enumerate(agent.members):
        yield f"members[{index}]", member
    if agent.coordinator:
        yield "coordinator", agent.coordinator
    for index, node in enumerate(agent.graph.nodes):
        if node.member and node.member not in agent.members:
            yield f"graph.nodes[{index}].member", node.member


def copy_of(agent: Agent) -> Agent:
    return Agent.FromString(agent.SerializeToString())


class Team:
    """Loads one level of a team with each query.

    An agent that is `given` stands in for the stored one. A built-in one serves where none is published.
    One of the `drafts` stands in for every version of its agent. A name in `versions` means that one, not the newest.
    """

    def __init__(
        self,
        tenant: str,
        given: Mapping[str, Agent],
        wanted: Iterable[str],
        max_depth: int,
        drafts: Mapping[str, Agent] | None = None,
        versions: Mapping[str, int] | None = None,
    ) -> None:
        self.agents: dict[str, Agent] = {}
        self._tenant, self._given, self._max_depth = tenant, given, max_depth
        self._drafts, self._versions = drafts or {}, dict(versions or {})
        self._archived: set[str] = set()
        self._asked: set[str] = set()
        self._wanted: list[str] = []
        self._heights: dict[str, int] = {}
        self._want(wanted)

    async def fetch(self, database: Database, choose: Choose | None = None) -> "Team":
        while self._wanted:
            rows = await database.fetch(_FIND, self._parameters())
            if choose and (rollouts := [row for row in rows if row.stable_version]):
                self._versions = await choose(rollouts) | self._versions
            self._add(rows)
        return self

    def read(self, connection: Connection, *, stable: bool = False) -> "Team":
        """With `stable`, as a conversation that is in no rollout has it."""
        while self._wanted:
            rows = connection.execute(_FIND, self._parameters()).all()
            if stable:
                self._versions |= {row.name: row.stable_version for row in rows if row.stable_version}
            self._add(rows)
        return self

    def _want(self, wanted: Iterable[str]) -> None:
        pending = list(wanted)
        for reference in pending:
            if reference in self._asked:
                continue
            self._asked.add(reference)
            if given := self._given.get(reference) or self._drafts.get(name_of(reference)):
                agent = self.agents[reference] = copy_of(given)
                pending += [member for _, member in references(agent)]
            else:
                self._wanted.append(reference)

    def _parameters(self) -> dict[str, Any]:
        names = [column_text(name_of(reference)) for reference in self._wanted]
        versions = [self._versions.get(reference) or version_in(reference) for reference in self._wanted]
        return {"tenant": self._tenant, "names": names, "versions": versions}

    def _add(self, rows: Sequence[Record]) -> None:
        wanted, self._wanted = set(self._wanted), []
        for row in rows:
            agent = Agent.FromString(row.definition)
            if row.admin_only:
                agent.access = "admin"
            if row.archived and agent.name in BUILT_IN:
                continue
            if row.archived:
                self._archived.add(agent.name)
            usual = self._versions.get(agent.name) or row.newest
            aliases = {f"{agent.name}@{agent.version}", agent.name if agent.version == usual else ""}
            for reference in aliases & wanted:
                self.agents[reference] = copy_of(agent)
                self._want(member for _, member in references(agent))
        for name in (wanted & BUILT_IN.keys()) - self.agents.keys():
            self.agents[name] = copy_of(BUILT_IN[name])

    def problems(self, agent: Agent) -> Iterator[tuple[str, str]]:
        """A new cycle must pass through the agent that is being published, so a walk from there finds it."""
        for field, member in references(agent):
            try:
                self.check(member, [agent.name])
            except (NotFound, FailedPrecondition) as error:
                yield field, error.message

    def check(self, reference: str, path: Sequence[str] = ()) -> int:
        """Raises if this agent cannot run as a member of those on `path`. Gives how deep its own team nests."""
        trail = " -> ".join([*path, reference])
        if reference in path:
            raise FailedPrecondition("MEMBER_CYCLE", f"members form a cycle: {trail}")
        if len(path) + self._heights.get(reference, 0) > self._max_depth:
            raise FailedPrecondition(
                "MEMBER_DEPTH", f"members nest deeper than {self._max_depth} levels (limits.member_depth): {trail}"
            )
        if reference not in self._heights:
            if (agent := self.agents.get(reference)) is None:
                raise NotFound("AGENT_NOT_FOUND", f"no published agent {reference!r}")
            if agent.name in self._archived:
                raise FailedPrecondition("AGENT_ARCHIVED", f"agent {agent.name!r} is archived")
            heights = [1 + self.check(member, [*path, reference]) for _, member in references(agent)]
            self._heights[reference] = max(heights, default=0)
        return self._heights[reference]
